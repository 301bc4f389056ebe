"""A model and a set-up hook for a cluster that is sent awkward constraints. They run inside a stage's process."""

from functools import partial

from support.scripted import ScriptedModel
from support.tiny import END_TOKEN

COMPILE_CPU_S = 0.6


def echoing_model(startup):
    """After the prompt `text|` it favours that text, then the tokenizer's end token. After `|` alone, newlines."""
    vocabulary = startup.checkpoint.vocabulary
    (bar,), (newline,) = vocabulary.encode("|"), vocabulary.encode("\n")

    def script(tokens):
        length = tokens.index(bar)
        said = len(tokens) - length - 1
        return newline if length == 0 else tokens[said] if said < length else END_TOKEN

    return ScriptedModel(len(vocabulary), script, wait_s=0.002)


def shorten_the_compile_deadline():
    from headrace.pipeline.workers import compile
    from headrace.stages.compile.compiler import CompileLimits, Compiler

    compile.Compiler = partial(Compiler, limits=CompileLimits(cpu_s=COMPILE_CPU_S))
