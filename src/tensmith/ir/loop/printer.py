"""The loop IR as Python-like text. Addresses count bytes."""

from collections.abc import Iterator

from tensmith.ir.expr.printer import ExpressionPrinter, type_name
from tensmith.ir.expr.scalar import Expr, Temp
from tensmith.ir.loop import nodes


def function_text(function: nodes.Function) -> str:
    return "\n".join(line for _, line in function_lines(function))


def function_lines(function: nodes.Function) -> Iterator[tuple[nodes.Statement | None, str]]:
    """Each line of the text, with the statement that it states, if any."""
    printer = _StatementPrinter()
    parameters = ", ".join(map(printer.declaration, function.parameters))
    yield None, f"def {function.name}({parameters}){f' -> {function.returns}' if function.returns else ''}:"
    yield from printer.block(function.body, "    ")


class _StatementPrinter(ExpressionPrinter):
    def declaration(self, temp: Temp) -> str:
        return f"{self.name(temp)}: {type_name(temp)}"

    def block(self, block: nodes.Block, indent: str) -> Iterator[tuple[nodes.Statement | None, str]]:
        if not block:
            yield None, f"{indent}pass"
        for statement in block:
            operands = nodes.operands(statement)
            definitions, texts = self.write(operands)
            yield from ((None, indent + definition) for definition in definitions)
            yield statement, indent + self._line(statement, dict(zip(operands, texts)))
            if isinstance(statement, nodes.For | nodes.While):
                yield from self.block(statement.body, indent + "    ")
            elif isinstance(statement, nodes.If):
                yield from self.block(statement.then, indent + "    ")
                if statement.otherwise:
                    yield None, f"{indent}else:"
                    yield from self.block(statement.otherwise, indent + "    ")

    def _line(self, statement: nodes.Statement, texts: dict[Expr, str]) -> str:
        def call(name: str, *arguments: Expr, **options: object) -> str:
            given = {key: value for key, value in options.items() if value is not None}
            named = [f"{k}={texts[v] if isinstance(v, Expr) else repr(v)}" for k, v in given.items()]
            return f"{name}({', '.join([*(texts[argument] for argument in arguments), *named])})"

        match statement:
            case nodes.Let(result, value):
                target = self.declaration(result) if isinstance(result, Temp) else self.name(result)
                return f"{target} = {texts[value]}"
            case nodes.Allocate(result, dtype, count):
                return f"{self.name(result)} = allocate({dtype}, {count})"
            case nodes.Load(result, address, mask, ordering, invariant):
                load = call("load", address, mask=mask, ordering=ordering, invariant=invariant or None)
                return f"{self.declaration(result)} = {load}"
            case nodes.Store(address, value, mask, ordering):
                return call(f"store[{type_name(value)}]", address, value, mask=mask, ordering=ordering)
            case nodes.Atomic(result, operation, address, value, ordering, expected):
                update = call(f"atomic_{operation}", address, value, expected=expected, ordering=ordering)
                return f"{self.declaration(result)} = {update}"
            case nodes.Call(result, address, arguments):
                target = "" if result is None else f"{self.declaration(result)} = "
                return target + call("call", address, *arguments)
            case nodes.Intrinsic(results, name, arguments):
                return f"{', '.join(map(self.declaration, results))} = " * bool(results) + call(
                    name, *arguments
                )
            case nodes.Prefetch(address, level):
                return call("prefetch", address, level=level)
            case nodes.Pause():
                return "pause()"
            case nodes.For(variable, begin, end):
                bounds = ", ".join(map(self.size, (end,) if begin == 0 else (begin, end)))
                return f"for {self.name(variable)} in range({bounds}):"
            case nodes.While():
                return "while True:"
            case nodes.Break():
                return "break"
            case nodes.If(condition):
                return f"if {texts[condition]}:"
            case nodes.Return(value):
                return "return" if value is None else f"return {texts[value]}"
