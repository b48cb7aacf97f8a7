"""Planting a fault in a CUDA kernel."""

from kvplug.cuda import compiler, cubins, launch


def plant_fault(monkeypatch, source, right, wrong, file=None):
    """Launch the kernels of `source` with `wrong` in place of `right`. `file` names a header that has it."""
    files = compiler.sources()
    file = file or source
    assert right.encode() in files[file]
    mutant = files[file].replace(right.encode(), wrong.encode())

    def cubin(kernel):
        if kernel.source != source:
            return cubins.cubin(kernel)
        with monkeypatch.context() as patch:
            patch.setitem(files, file, mutant)
            return compiler.compile_kernel(kernel).cubin

    monkeypatch.setattr(launch, "cubin", cubin)
