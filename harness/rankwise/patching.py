"""The one way in which rankwise replaces another library's attribute, so `patch(` lists them."""

import inspect
from dataclasses import dataclass

_ABSENT = object()


@dataclass(frozen=True)
class Patch:
    """A change that was made, and how to take it back."""

    owner: object
    name: str
    reason: str
    before: object  # the owner's own value; `_ABSENT` if it was inherited or is new

    def undo(self) -> None:
        if self.before is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)


def patch(owner: object, name: str, value: object, *, reason: str, new: bool = False) -> Patch:
    """Set an attribute of somebody else's module, class or object.

    The attribute must exist, unless `new` says otherwise. Setting a name that a library has dropped
    would succeed and do nothing, and whatever relied on it would be wrong in silence.
    """
    own = getattr(owner, "__dict__", None)
    is_own = own is not None and name in own
    if not (new or is_own) and inspect.getattr_static(owner, name, _ABSENT) is _ABSENT:
        label = getattr(owner, "__name__", type(owner).__name__)
        message = f"{label} has no attribute {name!r}, which is replaced because {reason}"
        raise AttributeError(message, name=name, obj=owner)
    before = getattr(owner, name, _ABSENT) if own is None else own.get(name, _ABSENT)
    setattr(owner, name, value)
    return Patch(owner, name, reason, before)
