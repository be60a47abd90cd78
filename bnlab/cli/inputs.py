"""Arrays named on a command line, matched to a model's inputs."""

from collections.abc import Sequence

from bnlab.errors import InputError
from bnlab.verify.comparing.files import Arrays, Ordered, arrange, load_array, load_arrays


def read_inputs(arguments: Sequence[str], names: Sequence[str]) -> Arrays:
    """Each argument is a file, a folder, or NAME=FILE. Arrays pair by name, or else in a stated order."""
    found, in_order = Ordered(), True
    for argument in arguments:
        if name := max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None):
            arrays = {name: load_array(argument.removeprefix(f"{name}="))}
        else:
            arrays = load_arrays(argument, "input")
        in_order &= len(arrays) == 1 or isinstance(arrays, Ordered)
        for name, array in arrays.items():
            if name in found and name in names:
                raise InputError(f"Input {name!r} is given twice. Give one array for each of {list(names)}.")
            while name in found:  # a/x.npy and b/x.npy
                name += "'"
            found[name] = array
    if found.keys() >= set(names):
        return {name: found[name] for name in names}
    if (paired := arrange(found if in_order else dict(found), names)) is None:
        raise InputError(
            f"The model's inputs are {list(names)}, but the files hold {list(found)}. Give one array for "
            "each: under the input's name, as NAME=FILE, or one file at a time in the inputs' order."
        )
    return paired
