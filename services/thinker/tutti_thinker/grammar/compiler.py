"""Builds one grammar for a reply from its output format and its tools."""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tutti.errors import InvalidRequestError
from tutti.v1.prompt_pb2 import TOOL_MODE_REQUIRED, OutputFormat, Prompt
from tutti.v1.stage_pb2 import Notice
from tutti_thinker.grammar.constraint import Content, Grammar, Vocabulary
from tutti_thinker.grammar.converter import TOO_COMPLEX, Converted, Converter
from tutti_thinker.grammar.json_schema import Json
from tutti_thinker.grammar.worker import MAX_SECONDS
from tutti_thinker.prompt.chat_template import CallFormat
from tutti_thinker.prompt.tokenizer import ChatTokenizer
from tutti_thinker.prompt.tools.choice import Tool, callable_tools

_ANY_OBJECT = '{"type": "object"}'
_MOST_SKIPPED_SHOWN = 5
_THREADS = 4


class GrammarCompiler:
    def __init__(self, tokenizer: ChatTokenizer, vocabulary: Vocabulary | None) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._converter = Converter()
        # Not asyncio's own threads, which tokenize the prompts of all requests.
        self._threads = ThreadPoolExecutor(_THREADS, "compile")

    async def check_strict_tools(self, prompt: Prompt) -> None:
        """A schema is refused in the first request that has it, and not only once its tool is called."""
        parts = _Parts(self._converter)
        for tool in callable_tools(prompt):
            if tool.strict:
                await parts.add_tool(tool, is_forced=False)

    async def compile(self, prompt: Prompt) -> tuple[Grammar | None, list[Notice]]:
        """None if the reply is free."""
        tools, choice, output = callable_tools(prompt), prompt.tool_choice, prompt.output_format
        is_forced, has_format = choice.mode == TOOL_MODE_REQUIRED, output.WhichOneof("kind") is not None
        limits_calls = is_forced or choice.single_call or choice.names or any(tool.strict for tool in tools)
        if not has_format and not (tools and limits_calls):
            return None, []
        param = (output.param or "output_format") if has_format else "tools"
        if self._vocabulary is None:
            raise InvalidRequestError(
                f"This model has no tokenizer.json or no end token, so {param} cannot be enforced.",
                param=param,
            )
        parts = _Parts(self._converter)
        if has_format:
            await parts.add_format(output, param)
        for tool in sorted(tools, key=lambda tool: not tool.strict):  # The others get the time that is left.
            await parts.add_tool(tool, is_forced)
        if tools:
            text = None if is_forced else "@format" if has_format else "TEXT"
            parts.grammars.insert(0, {"lark_grammar": self._with_calls(text, tools, choice.single_call)})
        source = json.dumps({"grammars": parts.grammars})
        is_json = is_forced or output.WhichOneof("kind") in ("json_schema", "json_object")
        content = Content.JSON if is_json else Content.OTHER if has_format else Content.TEXT
        compiling = self._threads.submit(Grammar, self._vocabulary, source, content, param)
        return await asyncio.wrap_future(compiling), parts.notices

    def _with_calls(self, text: str | None, tools: Sequence[Tool], single: bool) -> str:
        """The Lark grammar of a reply that is `text` or calls, as the model's chat template writes them."""
        call_format = self._tokenizer.call_format
        key = "parameters" if call_format is CallFormat.BARE else "arguments"
        rules = ["body: " + "\n | ".join(_call_body(tool, key) for tool in tools)]
        if call_format is CallFormat.TAGGED:
            opening, closing = self._tokenizer.tags("tool_call")
            calls = "call" if single else r'call ("\n" call)*'
            start = f"TEXT? ({calls})?" if text == "TEXT" else f"{calls} | {text}" if text else calls
            rules += [rf'call: <[{opening}]> "\n" body "\n" <[{closing}]>', "TEXT: /(?s:.+)/"]
        else:
            # Llama 3's template takes one call in a turn, and a small model would repeat its call for ever.
            start = f"body | {text}" if text else "body"
            rules.append(r"TEXT: /\s{0,4}[^{\s](?s:.*)/")
        return "\n".join([f"start: {start}", *rules])


class _Parts:
    """The grammars that one request's schemas become."""

    def __init__(self, converter: Converter) -> None:
        self.grammars: list[Json] = []
        self.notices: list[Notice] = []
        self._converter = converter
        self._seconds = 0.0

    async def add_format(self, output: OutputFormat, param: str) -> None:
        kind = output.WhichOneof("kind")
        if kind == "choice" and not output.choice.texts:
            raise InvalidRequestError(f"{param} has no choices. Give at least one.", param=param)
        source = {
            "json_schema": ("schema", output.json_schema),
            "json_object": ("schema", _ANY_OBJECT),
            "choice": ("choice", json.dumps(list(output.choice.texts), ensure_ascii=False)),
            "regex": ("regex", output.regex),
            "grammar": ("grammar", output.grammar),
        }[str(kind)]
        self._add("format", await self._convert(*source), param)

    async def add_tool(self, tool: Tool, is_forced: bool) -> None:
        """A tool that is not strict is never refused for its schema. It gets as much of it as compiles."""
        name, param = f"tool{tool.index}", f"tools[{tool.index}].function.parameters"
        if tool.strict or is_forced:
            kind = "arguments" if tool.strict else "loose arguments"
            converted = await self._convert(kind, json.dumps(tool.parameters, ensure_ascii=False))
            if tool.strict or not converted.error:
                return self._add(name, converted, param)
            self._warn(param, f"the whole schema ({converted.error[:300]})")
        return self._add(name, await self._converter.convert("schema", _ANY_OBJECT), param)

    async def _convert(self, kind: str, text: str) -> Converted:
        """Under the time limit that the request's parts share."""
        if self._seconds < MAX_SECONDS:
            converted = await self._converter.convert(kind, text)
            self._seconds += converted.seconds
            if self._seconds < MAX_SECONDS:
                return converted
        return Converted(error=TOO_COMPLEX)

    def _add(self, name: str, converted: Converted, param: str) -> None:
        if error := converted.error:
            raise InvalidRequestError(
                f"{param} cannot be compiled: {error[:450].rstrip('.')}.", param=param, code="invalid_grammar"
            )
        if converted.skipped:
            more = len(converted.skipped) - _MOST_SKIPPED_SHOWN
            shown = "; ".join(item[:200] for item in converted.skipped[:_MOST_SKIPPED_SHOWN])
            self._warn(param, f"{shown}; and {more} more" if more > 0 else shown)
        self.grammars.append(converted.grammar | {"name": name})

    def _warn(self, param: str, what: str) -> None:
        message = f"{param}: Not enforced, so check it in the reply: {what}."
        self.notices.append(Notice(code="schema_not_enforced", message=message))


def _call_body(tool: Tool, key: str) -> str:
    """In the same pieces as any JSON, so that a call and a JSON reply may begin alike."""
    pieces = ["{", '"name"', ": ", json.dumps(tool.name, ensure_ascii=False), ", ", f'"{key}"', ": "]
    return " ".join([*(json.dumps(piece, ensure_ascii=False) for piece in pieces), f'@tool{tool.index} "}}"'])
