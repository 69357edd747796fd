"""Installed as `sgl_kernel`, which SGLang imports even where it calls none of its kernels."""


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def refuse(*arguments, **keywords):
        raise RuntimeError(f"sgl_kernel.{name} needs a GPU")

    return refuse
