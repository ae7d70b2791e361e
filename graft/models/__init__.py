"""What a model is: its config, parameters, tokenizer and folder. No other package reads those files raw."""
