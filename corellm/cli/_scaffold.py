"""Writes a new plugin's folder."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from string import Template

from corellm.cli import _inventory
from corellm.cli._templates import FILES
from corellm.plugins import CONTRACT_VERSION


def write(name: str) -> str:
    """Write the folder `name`, and return the architecture that its plugin registers."""
    words, folder, entries = _words(name), Path(name), _inventory.installed()
    package = "_".join(["corellm", *words])
    if folder.exists() or folder.is_symlink():
        raise ValueError(f"{folder.absolute()} exists already. Remove it, or choose another name.")
    if name in [entry.name for entry in entries]:
        raise ValueError(f"A plugin named {name!r} is installed already. Choose another name.")
    if find_spec(package):
        raise ValueError(f"The package {package} is installed already. Choose another name.")
    architecture = _free_architecture(words, entries)
    values = {
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "architecture": architecture,
        "contract": CONTRACT_VERSION,
    }
    try:
        folder.mkdir()
        try:
            for path, text in FILES.items():
                file = folder / Template(path).substitute(values)
                file.parent.mkdir(exist_ok=True)
                file.write_text(Template(text).substitute(values))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        raise ValueError(f"Cannot write {folder.absolute()}: {error}") from None
    return architecture


def _words(name: str) -> list[str]:
    stem = re.sub(r"^corellm([-_]|$)", "", name.lower())
    if len(name) > 64 or not (name.isascii() and re.fullmatch(r"[a-z]([-_]?[a-z0-9])*", stem)):
        raise ValueError(
            f"{name!r:.80} cannot name a plugin. Use up to 64 letters and digits, such as "
            "my-model, with a letter first and single - or _ between words. A leading 'corellm' "
            "does not count, and the folder is made in the current one."
        )
    return re.split("[-_]", stem)


def _free_architecture(words: list[str], entries: list[_inventory.Entry]) -> str:
    """The new model computes what Llama does, so it must not take over any real architecture."""
    import transformers

    taken = {*dir(transformers), *(name for entry in entries for name in entry.architectures)}
    architecture = "".join(word.capitalize() for word in words) + "ForCausalLM"
    while architecture in taken:
        architecture = f"My{architecture}"
    return architecture
