"""The `gcs` command. Each subcommand's module is imported only when it is used."""

import difflib
import gc
import importlib
import io
import os
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from gcs.cli.exits import exit_code
from gcs.cli.text import plain
from gcs_common.model.errors import GcsError, InvalidArgument, quote

# Under each heading of `gcs --help`, a subcommand's name, the module of this package that defines
# it, and its line. The module has a function or a `typer.Typer` of that name, or after a colon.
SECTIONS = {
    "Start": {
        "up": ("up", "Start a daemon and a node on this machine."),
        "server": ("server", "Start the daemon."),
        "node": ("node", "Offer this machine to the daemon."),
        "autoscaler": ("autoscaler", "Launch nodes for waiting groups, and give idle ones back."),
    },
    "Ask for groups": {
        "create": ("create", "Create groups from a spec file or from flags."),
        "plan": ("explain", "Say what a group would get, and change nothing."),
        "wait": ("wait", "Wait until groups are placed, or jobs are done."),
        "pause": ("change", "Give a group's resources back, and keep its request."),
        "resume": ("change", "Let a paused group ask for resources again."),
        "remove": ("change", "Remove groups and free their resources."),
        "schema": ("schema", "Print the JSON Schema of spec files."),
    },
    "Run work": {
        "run": ("run", "Run a command as a gang, with one process for each bundle or GPU."),
        "jobs": ("jobs", "List jobs, or describe one."),
        "logs": ("logs", "Show a job's output."),
        "exec": ("exec:exec_command", "Run a command beside a rank of a running job."),
        "cancel": ("jobs", "Stop jobs, with notice."),
        "rerun": ("jobs", "Submit a job again."),
    },
    "Look": {
        "status": ("status", "Show nodes, groups and pending demand."),
        "dashboard": ("dashboard", "Print a link to the web dashboard."),
        "list": ("groups:list_groups", "List groups."),
        "describe": ("describe", "Show a group's options, placement and history."),
        "explain": ("explain", "Say why a group has the option it has, or none."),
        "history": ("describe", "Show what has happened to a group."),
        "events": ("events", "Show what has happened in the cluster, by time, kind or subject."),
        "watch": ("watch", "Print each change to groups as it happens."),
        "nodes": ("nodes", "List nodes, or show one."),
        "demand": ("demand", "List what is waiting, in the order of the queue."),
        "usage": ("usage", "Show the resource-hours that teams and their members have used."),
    },
    "Look after a cluster": {
        "backup": ("backup", "Copy a running cluster's state to a file."),
        "restore": ("backup", "Load a backup into a new data folder or database."),
        "release": ("backup", "List or release the nodes that a restore put in quarantine."),
        "cordon": ("drain", "Place no more groups on a node, and let its groups finish."),
        "uncordon": ("drain", "Take a cordoned node back into use."),
        "drain": ("drain", "Move groups off a node, and place no more there."),
        "undrain": ("drain", "Take a drained node back into use."),
        "enable-gpu": ("drain:enable_gpu", "Take a withdrawn GPU back into use."),
        "enable-node": ("drain:enable_node", "Take a node that is avoided back into use."),
        "env": ("env", "Print the variables with which programs reach the local daemon."),
        "quota": ("quota", "Set and show what each team is guaranteed and may hold."),
        "ray": ("ray", "Place groups on a Ray cluster."),
        "slurm-notice": ("slurm:slurm_notice", "Wait until this Slurm job is about to end."),
        "token": ("token", "Create, list and revoke tokens."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}

_OTHER_WORDS = {
    "apply": "create",
    "delete": "remove",
    "get": "list",
    "kill": "cancel",
    "ls": "list",
    "ps": "jobs",
    "queue": "demand",
    "rm": "remove",
    "stop": "cancel",
    "submit": "run",
}
# Flags with which other schedulers ask for resources.
_RESOURCE_FLAGS = {"--cpu", "--cpus", "--gpu", "--gpus", "--gres", "--mem", "--memory", "--nodes"}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class of an unknown option.
            flag = getattr(error, "option_name", None)
            if flag in _RESOURCE_FLAGS and any("--bundle" in each.opts for each in self.params):
                example = "--bundle 2xGPU=8,CPU=32,memory=64Gi"
                ctx.fail(f"No such option: {flag}. Ask for resources as in {example}")
            raise

    def invoke(self, ctx: Any) -> Any:
        gc.freeze()
        gc.enable()
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List options under their headings, as Typer does only through Rich, which is slow."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                heading = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(heading, []).append(record)
        sections["Connection"] = sections.pop("Connection", [])  # The least used comes last.
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """A command's entry in the list of commands, which needs no import."""
        if cmd_name not in COMMANDS:
            return None
        return TyperCommand(cmd_name, help=COMMANDS[cmd_name][1])

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, commands in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(n.ljust(width), line) for n, (_, line) in commands.items()])

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        close = difflib.get_close_matches(_OTHER_WORDS.get(args[0], args[0]), COMMANDS, n=1)
        if close and args[0] not in COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        name, _, rest = super().resolve_command(ctx, args)
        if name is None:
            return None, None, rest
        module, _, attribute = COMMANDS[name][0].partition(":")
        command = getattr(importlib.import_module(f"gcs.cli.{module}"), attribute or name)
        if not isinstance(command, typer.Typer):
            function, command = command, typer.Typer(add_completion=False)
            # The flags after the program that `gcs run` is given are that program's own.
            settings = {"allow_interspersed_args": name != "run"}
            command.command(name, context_settings=settings)(function)
        command.rich_markup_mode = None
        for registered in command.registered_commands:
            registered.cls = _Command
        return name, typer.main.get_command(command), rest


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gcs-placement {version('gcs-placement')}")
        raise typer.Exit


@app.callback()
def gcs(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Gang-scheduled placement groups with ordered fallbacks."""


def main() -> None:
    """Run the command, and turn an expected failure into one line."""
    # gRPC's own log would repeat, less clearly, the errors that are reported here.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale lacks.
    # Imports leave no garbage, and looking for some takes a tenth of a command's time.
    gc.disable()
    try:
        app(prog_name="gcs")
    except GcsError as error:
        _fail(error)
    except UnicodeEncodeError as error:  # Arguments and variables can hold any bytes.
        _fail(InvalidArgument(f"{quote(error.object)} is not valid Unicode"))
    except OSError as error:
        # If it was the output that failed, Python would try it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _fail(GcsError(str(error)))


def _fail(error: GcsError) -> NoReturn:
    print("error:", "\n".join(map(plain, str(error).split("\n"))), file=sys.stderr)
    sys.exit(exit_code(error))
