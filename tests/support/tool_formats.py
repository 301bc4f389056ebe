"""A small model of each tool format."""

from dataclasses import replace

from .families import FAMILIES


def with_tools(reasoning, tools, control="", added=""):
    family = FAMILIES[reasoning]
    return replace(family, tools=tools, control=f"{family.control} {control}", added=f"{family.added} {added}")


MODELS = {family.tools: family for family in reversed(FAMILIES.values()) if family.tools != "none"} | {
    "granite": with_tools("granite3_3", "granite", "<|tool_call|>"),
    "gemma4": with_tools("gemma4", "gemma4", '<|tool_call> <tool_call|> <|"|>'),
    "mistral": with_tools("mistral", "mistral", "[TOOL_CALLS] [ARGS]"),
    "deepseek_v4": with_tools("deepseek_r1", "deepseek_v4", "｜DSML｜"),
    "deepseek_v41": with_tools("deepseek_r1", "deepseek_v41", added="｜DSML｜"),
    "lfm2": with_tools("qwen3", "lfm2", "<|tool_call_start|> <|tool_call_end|>"),
    "minimax_m2": with_tools("minimax_m2", "minimax_m2", added="<minimax:tool_call> </minimax:tool_call>"),
}


def turn_with(name, text, before=""):
    family = MODELS[name]
    ending = {"kimi_k3": "<|close|>message<|sep|>"}.get(name, "") + family.ends.split()[-1]
    return family.thought.format("Hm") + before + text + ending
