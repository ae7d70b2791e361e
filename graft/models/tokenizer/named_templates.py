"""The chat templates that a merge or a training run can ask for by name."""


def _turns(turn: str, answer: str, opening: str = "") -> str:
    loop = "{% for message in messages %}" + turn + "{% endfor %}"
    return opening + loop + "{% if add_generation_prompt %}{{ '" + answer + "' }}{% endif %}"


def _by_role(system: str, user: str, assistant: str) -> str:
    return (
        "{% if message['role'] == 'system' %}{{ " + system + " }}"
        "{% elif message['role'] == 'user' %}{{ " + user + " }}"
        "{% else %}{{ " + assistant + " }}{% endif %}"
    ).replace("TEXT", "message['content']")


# Each template, and the token that ends its turns if that is not the model's own EOS.
TEMPLATES: dict[str, tuple[str, str | None]] = {
    "chatml": (
        _turns(
            r"{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}",
            r"<|im_start|>assistant\n",
        ),
        "<|im_end|>",
    ),
    "llama3": (
        _turns(
            r"{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' }}"
            r"{{ message['content'] | trim }}<|eot_id|>",
            r"<|start_header_id|>assistant<|end_header_id|>\n\n",
            opening="{{ bos_token }}",
        ),
        "<|eot_id|>",
    ),
    "exaone": (
        _turns(
            _by_role(
                r"'[|system|]' + TEXT + '[|endofturn|]\n'",
                r"'[|user|]' + TEXT + '\n'",
                r"'[|assistant|]' + TEXT + '[|endofturn|]\n'",
            ),
            "[|assistant|]",
            opening=r"{% if messages[0]['role'] != 'system' %}{{ '[|system|][|endofturn|]\n' }}{% endif %}",
        ),
        "[|endofturn|]",
    ),
    "alpaca": (
        _turns(
            _by_role(
                r"TEXT + '\n\n'",
                r"'### Instruction:\n' + TEXT + '\n\n'",
                r"'### Response:\n' + TEXT + eos_token + '\n\n'",
            ),
            r"### Response:\n",
            opening="{{ bos_token }}",
        ),
        None,
    ),
    "mistral": (
        _turns(
            _by_role(
                r"'[INST] ' + TEXT + '\n\n'",
                "('' if loop.index0 and messages[loop.index0 - 1]['role'] == 'system' else '[INST] ')"
                " + TEXT + ' [/INST]'",
                "' ' + TEXT + eos_token",
            ),
            "",
            opening="{{ bos_token }}",
        ),
        None,
    ),
}
