"""Runs a command, and ends every process that descends from it when it or the agent ends.

The agent starts this as a script, with a socket and the command as arguments. Each byte from the
socket is a signal for the command, and its end means "kill". The command's exit code is written
back once no descendant is left. One shim runs for each process, so it imports little.
"""

import ctypes
import os
import select
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHIELDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)

_prctl = ctypes.CDLL(None).prctl


def main(control: int, command: list[str]) -> None:
    """Run a command, and report its exit code once no descendant is left."""
    os.set_inheritable(control, False)
    # Orphans come here and not to init, so none escapes by forking twice or leaving its session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    received: set[int] = set()
    for number in (signal.SIGCHLD, *_SHIELDED):
        signal.signal(number, lambda number, _: received.add(number))
    child = os.fork()
    if not child:
        _exec(command)
    codes: dict[int, int] = {}
    try:
        _forward_signals(child, control, wakeup, codes)
    finally:
        while _reap(codes):
            for pid in _children():
                _send(pid, signal.SIGKILL)
            _wait_for([wakeup], 10)
    # Unless it uses cgroups, Slurm warns of preemption by signalling every process of the job.
    preempted = signal.SIGTERM in received and "SLURM_JOB_ID" in os.environ
    os.write(control, str(codes[child]).encode() + b"!" * preempted)


def _exec(command: list[str]) -> None:
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        # If the machine runs out of memory, the kernel should pick work and not the agent.
        if os.access(score := "/proc/self/oom_score_adj", os.W_OK):
            os.write(os.open(score, os.O_WRONLY), b"1000")
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        print(f"cannot run {command[0]!r}: {error}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _forward_signals(child: int, control: int, wakeup: int, codes: dict[int, int]) -> None:
    """Pass on signals until it is time to kill whatever is left."""
    sent: set[int] = set()
    signalled: set[int] = set()
    while _reap(codes):
        if child in codes:
            if -codes[child] not in sent:
                return
            # A wrapper, such as a shell, died of the signal, which was meant for what it ran.
            for pid in set(_children()) - signalled:
                signalled.add(pid)
                _send(pid, -codes[child])
        if (numbers := _wait_for([wakeup, control], None).get(control)) == b"":
            return
        for number in numbers or b"":
            sent.add(number)
            for pid in _children() if child in codes else [child]:
                _send(pid, number)


def _send(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except PermissionError:
        pass  # It has become another user, and can only be waited for.


def _wait_for(descriptors: list[int], milliseconds: int | None) -> dict[int, bytes]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor: os.read(descriptor, 4096) for descriptor, _ in poll.poll(milliseconds)}


def _reap(codes: dict[int, int]) -> bool:
    """Note the exit codes of children that have ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    """Their ids cannot be reused before `_reap`, so they are safe to signal."""
    children = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        children.append(pid)
    return children


if __name__ == "__main__":
    try:  # noqa: SIM105
        main(int(sys.argv[1]), sys.argv[2:])
    except ConnectionError:
        pass  # The agent has died, and the command has been ended.
