"""Rewrites a chat for a template that does not take tools, calls or results as OpenAI's messages have them.

Each function changes the template's variables in place.
"""

import hashlib
import json
import re
from typing import Any

from tensmith.llm.replies.calls import CallSyntax
from tensmith.llm.replies.tools import ToolCall


def write_calls_as_content(variables: dict[str, Any], syntax: CallSyntax) -> None:
    for message in variables["messages"]:
        if calls := message.pop("tool_calls", None):
            spelled = syntax.spell(
                [ToolCall(x["name"], x.get("arguments") or {}) for x in map(_function, calls)]
            )
            message["content"] += spelled


def put_tools_in_system_message(variables: dict[str, Any]) -> None:
    """Phi-4-mini."""
    if not variables["tools"]:
        return
    messages = variables["messages"]
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
    messages[0]["tools"] = json.dumps([*map(_function, variables["tools"])], ensure_ascii=False)


def shorten_call_ids(variables: dict[str, Any]) -> None:
    """Mistral's are nine letters or digits, and a client may have others."""
    for message in variables["messages"]:
        for owner, key in (
            *((call, "id") for call in message.get("tool_calls", ())),
            (message, "tool_call_id"),
        ):
            if isinstance(id := owner.get(key), str) and not re.fullmatch("[a-zA-Z0-9]{9}", id):
                owner[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def put_results_beside_calls(variables: dict[str, Any]) -> None:
    """Gemma 4's first template."""
    messages: list[dict[str, Any]] = []
    for message in variables["messages"]:
        if message["role"] == "tool" and messages and (calls := messages[-1].get("tool_calls")):
            results = messages[-1].setdefault("tool_responses", [])
            answered = [
                call for call in calls if call.get("id") and call["id"] == message.get("tool_call_id")
            ]
            name = _function(answered[0] if answered else calls[len(results)])["name"]
            results.append({"name": name, "response": message["content"]})
        else:
            messages.append(message)
    variables["messages"] = messages


def pair_calls_with_results(variables: dict[str, Any]) -> None:
    """gpt-oss's template shows only a message's first call, and names each result after the last shown.

    It also fails on a tool that has no description, and on a call that has both reasoning and content.
    """
    for tool in variables["tools"] or ():
        _function(tool).setdefault("description", "")
    waiting, messages = variables["messages"][::-1], []
    while waiting:
        messages.append(message := waiting.pop())
        if not (calls := message.pop("tool_calls", None)):
            continue
        thoughts = message.pop("thinking", ""), message.pop("content", "")
        message["thinking"] = "\n\n".join(filter(None, thoughts))
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        order = {call["id"]: at for at, call in enumerate(calls) if call.get("id")}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for at, call in enumerate(calls):
            if at:
                messages.append({"role": "assistant"})
            messages[-1]["tool_calls"] = [call]
            if results and order.get(results[0].get("tool_call_id"), at) <= at:
                messages.append(results.pop(0))
        messages += results
    variables["messages"] = messages


def _function(entry: dict[str, Any]) -> dict[str, Any]:
    function: dict[str, Any] = entry.get("function", entry)
    return function
