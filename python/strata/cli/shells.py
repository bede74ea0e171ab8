"""Commands for the user's shell to evaluate."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Shell:
    assignment: Callable[[str, str], str]
    # Evaluating nothing succeeds, so a failure has to be printed as a command.
    failure: str
    # How to evaluate the output of one command, and then run another unless that failed.
    usage: str

    def exports(self, variables: Mapping[str, object]) -> str:
        return "\n".join(self.assignment(name, str(value)) for name, value in variables.items())


def _for_sh(name: str, value: str) -> str:
    return f"export {name}={shlex.quote(value)}"


def _for_powershell(name: str, value: str) -> str:
    # In ASCII, since PowerShell reads a pipe in the console's code page.
    text = re.sub(r'[^ -~]|["$`]', lambda m: f"$([char]::ConvertFromUtf32({ord(m[0])}))", value)
    return f'$env:{name} = "{text}"'


SHELLS = {
    "sh": Shell(_for_sh, "false", 'eval "$({} || echo false)" && {}'),
    "powershell": Shell(
        _for_powershell,
        'throw "strata connect failed"',
        # Without Out-String, the throw counts as the running program's failure, and ends no line.
        "{} | Out-String | Invoke-Expression; if ($?) {{ {} }}",
    ),
}


def default_shell() -> str:
    # Git Bash sets this variable.
    return "powershell" if sys.platform == "win32" and "MSYSTEM" not in os.environ else "sh"
