"""Python runs this as it starts, when `samebits record` or `samebits run` has put this folder first on its path."""

import importlib
import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [each for each in sys.path if each != _HERE]
_ours = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this hides, if there is one
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)


class _AtFirstImport:
    """Waits for the program to load PyTorch or samebits, since it may set variables that they and NumPy read."""

    record = os.environ.pop("SAMEBITS_RECORD", "")
    run = os.environ.get("SAMEBITS_RUN", "")  # the program's own child processes get the GPU too
    loading = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("torch", "samebits"):
            return None
        others = (finder for finder in sys.meta_path if id(finder) != id(self) and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and (loader := spec.loader):

            def load(module: object) -> None:
                del loader.exec_module
                self.loading += 1
                loader.exec_module(module)  # type: ignore[arg-type]
                if self.loading == 1:
                    self.join()
                self.loading -= 1

            loader.exec_module = load  # type: ignore[method-assign]
        return spec

    def join(self) -> None:
        if self.run and "torch" in sys.modules:
            request, self.run = self.run, ""
            importlib.import_module("samebits.torch.simulation.program").start(request)
        if self.record:
            importlib.import_module("samebits.recordings.record.program").join(self.record)


if _AtFirstImport.record or _AtFirstImport.run:
    sys.meta_path.insert(0, _AtFirstImport())  # type: ignore[arg-type]
