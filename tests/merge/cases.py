"""The merges that are compared with mergekit's. They name their models by relative paths."""

from tests.merge.support import METHODS, recipe

RANDOM = ["dare_linear", "dare_ties", "della", "della_linear"]
LAYERS = 4


def entries(*models, **parameters):
    return [
        {"model": model, "parameters": {name: values[i] for name, values in parameters.items()}}
        for i, model in enumerate(models)
    ]


def piece(first, stop, *models, **rest):
    return {"sources": [{"model": model, "layer_range": [first, stop]} for model in models], **rest}


def exact_cases(base="base", a="tune1", b="tune2", c="tune3"):
    cases = {method: recipe(method, base, [a, b, c]) for method in METHODS if method not in RANDOM}
    uneven = entries(a, b, c, weight=[0.7, -0.2, 0.4], density=[0.3, 1, 0.8])
    pair = entries(a, b, weight=[0.3, 0.9])
    by_name = [{"filter": "self_attn", "value": [0, 0.5, 0.3, 1]}, {"filter": "mlp", "value": [1, 0]}, {"value": 0.4}]
    changes = {
        "ties-uneven": {"models": uneven, "parameters": {"normalize": False, "rescale": True, "lambda": 0.7}},
        "ties-negative": {"models": uneven, "parameters": {"int8_mask": True}},
        "breadcrumbs-uneven": {"models": uneven, "parameters": {"gamma": 0.3, "normalize": True}},
        "task_arithmetic-normalized": {"parameters": {"weight": [0.2, 0.9], "normalize": True, "lambda": 1.5}},
        "linear-unlisted-base": {"base_model": base, "models": pair, "parameters": {"weight": 2, "normalize": False}},
        "karcher-with-base": {"base_model": base, "parameters": {"max_iter": 2}},
        "slerp-gradients": {"parameters": {"t": by_name}},
        "nuslerp-no-base": {"base_model": None, "models": pair},
        "nuslerp-rows": {"models": pair, "parameters": {"nuslerp_flatten": False}},
        "nuslerp-columns": {"models": pair, "parameters": {"nuslerp_flatten": False, "nuslerp_row_wise": True}},
        "multislerp-no-base": {"base_model": None, "models": entries(a, b, c, weight=[1, 2, 0.5])},
        "multislerp-unnormalized": {"parameters": {"weight": 0.5, "normalize_weights": False}},
        "model_stock-rows": {"parameters": {"filter_wise": True}},
        "sce-everything": {"parameters": {}},
        "ramplus_tl-strong": {"parameters": {"epsilon": 0.04, "r": 0.5, "alpha": 5}},
        "passthrough-stack": {"models": None, "slices": [piece(0, 3, a), piece(1, 4, b), piece(4, 4, c)]},
        "slerp-slices": {
            "models": None,
            "parameters": {"t": by_name},
            "slices": [
                piece(0, 3, base, a),
                piece(1, 2, b, c, base_model=c, parameters={"t": [{"filter": "mlp", "value": [0.1, 0.8]}]}),
                {"sources": [{"model": a, "layer_range": [0, 2]}, {"model": base, "layer_range": [2, 4]}]},
            ],
        },
        "linear-tied-head": {"models": entries(a, "tied", weight=[1, 2])},
        "linear-rounded-on-load": {"dtype": "bfloat16", "out_dtype": "float32", "models": entries(a, weight=[1])},
        "linear-promoted": {"dtype": None, "models": entries("half", "brain", weight=[1, 2])},
        "linear-union": {"models": entries(a, "xy", "yx", weight=[1, 2, 3]), "tokenizer_source": "union"},
        "ties-base-tokens": {"models": entries("xy", "yx", weight=[1, 2]), "tokenizer": {"source": "base"}},
        "task_arithmetic-tokens": {
            "models": entries("xy", "yx", weight=[0.5, 0.2]),
            "tokenizer": {
                "source": "xy",
                "pad_to_multiple_of": 64,
                "tokens": {
                    "<x>": {"source": "yx", "force": True},
                    "<new>": {"source": {"kind": "model_token", "model": "yx", "token": "<y>"}},
                    "<nothing>": {"source": {"kind": "zero"}},
                },
            },
        },
    }
    return cases | {name: cases[name.partition("-")[0]] | change for name, change in changes.items()}


EXACT = exact_cases()
