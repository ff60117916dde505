"""The process in which Triton compiles. It reads requests from its parent, and answers each in turn."""

import os
import pickle
import sys
from typing import Any

from samebits.base.errors import Refused, optional
from samebits.testing.triton.compiler import Compiled

_WARP = 32


class _Driver:
    """Tells Triton of a GPU that is not there."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps a cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return optional("triton.backends.compiler", "triton").GPUTarget("cuda", self._capability, _WARP)


def _compiled(kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], capability: int) -> Compiled:
    triton, back_end = optional("triton", "triton"), optional("triton.backends.nvidia.compiler", "triton")
    triton.runtime.driver.set_active(_Driver(capability))
    made = kernel.run(*arguments, grid=(1,), warmup=True, **keywords)
    about, ptx = made.metadata, made.asm["ptx"]
    takes_capability = back_end.get_ptxas.__code__.co_argcount > 0
    ptxas = back_end.get_ptxas(capability) if takes_capability else back_end.get_ptxas()
    return Compiled(
        name=about.name,
        ptx=ptx,
        types=dict(made.src.signature),
        warps=about.num_warps,
        blocks_in_a_cluster=about.num_ctas,
        shared=about.shared,
        scratch=about.global_scratch_size,
        descriptors=getattr(about, "tensordesc_meta", None) or [],
        may_fuse=about.enable_fp_fusion,
        assembler=[ptxas.path, "-lineinfo", f"--gpu-name={back_end.sm_arch_from_capability(capability)}"],
        disassembler=triton.knobs.nvidia.nvdisasm.path,
    )


def _answer(request: bytes) -> bytes:
    try:
        return pickle.dumps(_compiled(*pickle.loads(request)))
    except Exception as error:
        try:
            pickle.loads(answer := pickle.dumps(error))
        except Exception:
            return pickle.dumps(Refused(f"Triton could not compile the kernel: {error}"))
        return answer


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the compiler prints must not mix with the answers
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        sys.path[:], environment, request = pickle.load(requests)
        os.environ.clear()
        os.environ.update(environment)  # Triton takes some of its options from there
        answers.write(_answer(request))
        answers.flush()


if __name__ == "__main__":
    main()
