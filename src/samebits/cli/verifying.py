"""The commands for transcripts: `verify` and `transcribe`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import samebits as sb
from samebits.base.checks import check_choice
from samebits.base.errors import BadValue, optional
from samebits.base.paths import check_output
from samebits.base.wording import amount
from samebits.cli import options
from samebits.cli.output import print_json, print_lines, progress, remark
from samebits.formats.format import BF16, FP16, FP32, as_format


def verify(
    transcripts: Annotated[list[Path], Argument(metavar="TRANSCRIPT...", help="JSON files.", show_default=False)],
    model: Annotated[str | None, Option(metavar="DIR", help="Use this model, and not the one that they name.")] = None,
    plans: Annotated[Path | None, Option(help="What `samebits capture` wrote on such a GPU.")] = None,
    engine: Annotated[str, Option(help="cpu, or cuda to send the products to any NVIDIA GPU.")] = "cpu",
    tries: Annotated[int, Option(min=0, help="Give up after this many timings that get no further.")] = 64,
    dask: options.Dask = None,
    as_json: options.Json = False,
) -> int:
    """Check by its bits that a model generated each transcript. Exits with 1 unless all are verified."""
    from samebits.base.parallel import dask_executor

    with dask_executor(dask) as executor, progress("verifying"):
        found = sb.verify(transcripts, model=model, plans=plans, engine=engine, tries=tries, executor=executor)
    if as_json:
        results = [{"path": str(path)} | each.as_data() for path, each in zip(transcripts, found, strict=True)]
        verdicts = {each.verdict for each in found}
        worst = next(verdict for verdict in ("refuted", "undetermined", "verified") if verdict in verdicts)
        print_json("verify", {"verdict": worst, "transcripts": results})
    else:
        for path, each in zip(transcripts, found, strict=True):
            print_lines(str(each) if len(found) == 1 else f"{path}: {each}".replace("\n", "\n  "))
    return 0 if all(found) else 1


def transcribe(
    model: Annotated[str, Argument(help="A Hugging Face model's name or folder.", show_default=False)],
    prompt: Annotated[str, Argument(help="The user's message.", show_default=False)],
    output: Annotated[Path, Option("--output", "-o", help="The JSON file to write.")],
    tokens: Annotated[int, Option(min=1, max=1 << 16, help="The most tokens to generate.")] = 64,
    dtype: Annotated[str, Option(help="bf16, fp16 or fp32.")] = "bf16",
    seed: Annotated[int | None, Option(min=0, max=(1 << 64) - 1, help="Sample, with this seed.")] = None,
    temperature: Annotated[float | None, Option(min=1e-10, help="By default, the model's own.")] = None,
    top_k: Annotated[int | None, Option(min=0, help="By default, the model's own.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="By default, the model's own.")] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the model's chat template.")] = False,
    gpu: Annotated[str | None, Option(help="Reproduce this GPU on the CPU. By default, use this machine's.")] = None,
    invariant: Annotated[bool, Option("--invariant", help="Generate under sb.torch.invariant.")] = False,
    as_json: options.Json = False,
) -> None:
    """Let a model answer a prompt, and write a transcript that `samebits verify` can check."""
    check_output(output, [".json"], Path(model).glob("*.json"))
    check_choice("--dtype", as_format(dtype), (BF16, FP16, FP32))
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    how: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if how and seed is None:
        raise BadValue("sampling needs --seed")
    torch = optional("torch", "torch")
    if not gpu and not torch.cuda.is_available():
        raise BadValue("this machine has no CUDA GPU; pass --gpu h100 to write what that would")
    from samebits.torch import pretrained

    with progress("generating"), sb.torch.reproduce(gpu) if gpu else contextlib.nullcontext() as run:
        tokenizer = pretrained.load_tokenizer(model)
        loaded = pretrained.load_model(model, as_format(dtype).type_name).to("cpu" if gpu else "cuda")
        if not loaded.can_generate():
            raise BadValue(f"expected a model that generates text, found {type(loaded).__name__}")
        if tokenizer.chat_template and not raw:
            chat = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        else:
            inputs = tokenizer(prompt)
        torch.manual_seed(seed or 0)
        ids = torch.tensor([inputs["input_ids"]], dtype=torch.int64, device=loaded.device)
        with sb.torch.invariant() if invariant else contextlib.nullcontext():
            transcript = sb.transcribe(loaded, ids, max_new_tokens=tokens, do_sample=seed is not None, **how)[0]
    transcript.save(output)
    text = tokenizer.decode(transcript.tokens, skip_special_tokens=True)
    if as_json:
        print_json("transcribe", {"path": str(output), "tokens": len(transcript.tokens), "text": text})
    else:
        print_lines(text)
        remark(f"{output}: {amount(len(transcript.tokens), 'token')} in {output.stat().st_size:,} bytes")
    if run and not run.is_certain:
        for line in str(run).split("\n"):
            remark(line)
