"""The merged model's tokenizer and chat template."""
