"""What `import horovod` finds in a job that `ringrun --as-horovod` has started."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__version__ = "0.28.1"  # ringreduce has the interface of this Horovod release.

# Importing one of Horovod's front ends makes these modules attributes of it.
_PARTS = {
    "torch": ("mpi_ops", "compression", "functions", "optimizer", "sync_batch_norm"),
    "tensorflow": ("mpi_ops", "compression", "functions", "sync_batch_norm"),
}
_FRONT_ENDS = ("torch", "tensorflow", "keras", "tensorflow.keras")
_OURS = {
    "horovod.common": "ringreduce",
    "horovod.common.exceptions": "ringreduce",
    "horovod.common.process_sets": "ringreduce",
    "horovod.keras.callbacks": "ringreduce.keras.callbacks",
    "horovod.tensorflow.keras.callbacks": "ringreduce.tensorflow.keras.callbacks",
    **{f"horovod.{name}": f"ringreduce.{name}" for name in _FRONT_ENDS},
    **{f"horovod.{name}.elastic": f"ringreduce.{name}.elastic" for name in _FRONT_ENDS},
    "horovod.ray": "ringreduce.ray",
    "horovod.spark": "ringreduce.spark",
    "horovod.common.elastic": "ringreduce.elastic",
    "horovod.torch.elastic.sampler": "ringreduce.torch.elastic",
    "horovod.torch.elastic.state": "ringreduce.torch.elastic",
    **{f"horovod.{name}.{part}": f"ringreduce.{name}" for name in _PARTS for part in _PARTS[name]},
}


class _Aliases:
    """An import hook. Each alias is a module of its own, so that ours gain no attributes."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _OURS:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(_OURS[module.__name__])
        vars(module).update({name: getattr(ours, name) for name in vars(ours).get("__all__", ())})
        if "__getattr__" in vars(ours):
            vars(module)["__getattr__"] = ours.__getattr__
        for part in _PARTS.get(module.__name__.removeprefix("horovod."), ()):
            importlib.import_module(f"{module.__name__}.{part}")
        if module.__name__.endswith(".compression"):
            choices = ours.Compression
            vars(module).update(
                Compressor=object, NoneCompressor=choices.none, FP16Compressor=choices.fp16
            )


def run(*args: Any, **kwargs: Any) -> list[Any]:
    import ringreduce

    return ringreduce.run(*args, **kwargs)


sys.meta_path.insert(0, _Aliases())
