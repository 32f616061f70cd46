"""Every sentence in the source that tells users to pass a flag or run a command has a test."""

import ast
import re

from tests.helpers import ROOT
from tests.hints import test_changing, test_chat, test_checking, test_models, test_preparing

ADVICE = re.compile(
    r"\b(pass|give|choose|name|make|leave|prepare|run|log|lower|correct|verify|use|check|see)\b"
    r"[^.]*(?<![\w-])(--[a-z{]|-o |`(tokenproof|hf|\{)|(?<=Run )`)",
    re.IGNORECASE,
)
# Hints that are followed outside the tables of cases, and where.
ELSEWHERE = {
    "pass --boilerplate": "hints/test_changing.py",
    "See `": "hints/test_others.py",
    "Verify without --executor": "hints/test_others.py",
    "or pass --precision fp32": "hints/test_others.py",
    "using --against": "hints/test_others.py",
    "Check --input_file": "hints/test_others.py",
    "Pass the --max_seq_length": "hints/test_others.py",
    "Give -o a folder or an s3": "hints/test_others.py",
    "Pass --tolerance instead": "hints/test_models.py",
    "Pass --inputs if the model": "hints/test_models.py",
    "its name as --api-key-env": "check/server/test_any_server.py",
    "Pass --model with the one to check": "check/server/test_any_server.py",
    "pass --only prompt,stop,settings": "check/server/test_any_server.py",
    "Name the other checks with --only": "check/server/test_any_server.py",
    "or leave out --data": "check/server/test_any_server.py",
    "Start llama-server with --": "check/server/test_llama_server.py",
    "that folder as --data": "check/server/test_any_server.py",
    "Pass --data with a chat folder": "check/server/test_llama_server.py",
    "as its --chat-template-file": "check/server/test_llama_server.py",
    "pass --precision.": "check/server/test_llama_server.py",
    "Give it a processing_class": "check/trainer/test_sound.py",
    "in 16 bits as --base": "check/weights/test_adapters.py",
    "Pass --part-size, or leave": "conversion/test_shuffling.py",
    "Pass a larger --part-size": "conversion/test_shuffling.py",
    "to make rows of it": "conversion/test_packing.py",
    "pass --module": "check/trainer/test_command.py",
    "pass --trust-remote-code": "check/tokenizer/test_other_libraries.py",
    "Leave out --special-tokens parse": "tokenizer/test_makers_files.py",
    "fewer --workers": "jobs/test_faults.py",
    "or add a GPU node": "jobs/scale/beside_ray.py",
}
# Following these takes a GPU, an account on the hub, or an LFS server.
NOT_FOLLOWED = ["Free the GPU's memory", "hf auth login", "git lfs pull"]


def sentences():
    """Each string of the source, with {} for what an f-string fills in."""
    for path in sorted(ROOT.glob("src/**/*.py")):
        is_help = "flags" in (path.stem, path.parent.name)
        nodes = [] if is_help else list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        joined = [node for node in nodes if isinstance(node, ast.JoinedStr)]
        inner = {value for node in joined for value in node.values}
        for node in joined:
            yield "".join(v.value if isinstance(v, ast.Constant) else "{}" for v in node.values)
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in inner and node not in docstrings:
                yield re.sub(r"\{(-[^{}]*)\}", r"\1", str(node.value))


def test_no_hint_goes_without_a_test():
    cases = [*test_preparing.CASES, *test_chat.CASES, *test_checking.CASES, *test_models.CASES]
    cases += test_changing.CASES
    known = [*(case.hint for case in cases), *ELSEWHERE, *NOT_FOLLOWED]
    advice = list(filter(ADVICE.search, sentences()))
    assert len(advice) > 60
    assert [text for text in advice if not any(hint in text for hint in known)] == []
