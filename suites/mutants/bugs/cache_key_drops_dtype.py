"""The propagation cache leaves a cast's `dtype` out of its key."""

CASE = "test_mixed_precision_cast.py"
FAILS_AT = (1, 2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("AssertionError: the wrapper has another cast's dtype",)


def apply(monkeypatch):
    from shardwise.tensor import keys

    describe = keys.describe

    def describe_without_dtype(op, args, kwargs):
        if op.name() == "aten::_to_copy":
            kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
        return describe(op, args, kwargs)

    monkeypatch.setattr(keys, "describe", describe_without_dtype)
