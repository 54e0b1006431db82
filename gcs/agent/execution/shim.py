"""Runs a command, and ends every process that descends from it when it or the agent ends.

The fork server makes one for each process, with a socket to the agent. Each byte from the socket is
a signal for the command, and its end means "kill". The command's exit code is written back once no
descendant is left. Work also gets a file with a deadline, and is frozen while that is past. Each
fork copies this module and its imports, so those are few.
"""

import ctypes
import os
import select
import signal
import sys
import time

WITHDRAWN = 0
"""Says that the last signal no longer asks the command to end."""
MERELY = 0x80
"""Is added to a signal that never did."""
CAUGHT = (
    *(signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM),
    *(signal.SIGPIPE, signal.SIGXFSZ),
)
"""These end no shim. They are not ignored, since the command would inherit that."""

_PYTHON_HANDLERS: "dict[int, signal._HANDLER]" = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGPIPE: signal.SIG_IGN,
    signal.SIGXFSZ: signal.SIG_IGN,
}
_PF_FORKNOEXEC = 0x40
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHELLS = ("sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh")
_FILTER_MILLISECONDS, _KILL_MILLISECONDS = 2000, 1000
_DEADLINE_MILLISECONDS, _THAW_MILLISECONDS = 1000, 50
_FOREVER = 1 << 62

_prctl = ctypes.CDLL(None).prctl


class _Freezer:
    """Keeps every descendant stopped while the deadline is past."""

    def __init__(self, control: int, deadline: int | None) -> None:
        self.stopped: set[int] = set()
        self._control, self._deadline = control, deadline
        self._scan_at = 0

    def may_start(self) -> bool:
        """Wait until work may run, or say that it is to end first."""
        while self._time_left() <= 0:
            if self._is_ending(_THAW_MILLISECONDS):
                return False
        return True

    def wait_for(self, descriptors: list[int], milliseconds: int, child: int) -> dict[int, bytes]:
        """As `_wait_for`, and obey the deadline meanwhile."""
        end = _now() + milliseconds
        while True:
            if (left := self._time_left()) <= 0:
                self._freeze(child)
            elif self.stopped and not self._is_ending(0):  # The agent kills before it thaws.
                self.stopped.clear()
                # Children first, or a shell with job control would see that they were stopped.
                for pid in reversed(_descendants()):
                    _send(pid, signal.SIGCONT)
            pause = min(left, _DEADLINE_MILLISECONDS) if left > 0 else _THAW_MILLISECONDS
            ready = _wait_for(descriptors, max(0, min(pause, end - _now())))
            if ready or _now() >= end:
                return ready

    def _freeze(self, child: int) -> None:
        if not self.stopped:
            self._scan_at = 0
            if child:
                _send(
                    -child, signal.SIGSTOP
                )  # That is most of them, before a scan that takes time.
        while _now() >= self._scan_at:
            # One may have forked since it was listed, or have been continued by someone else.
            found = {_send(pid, signal.SIGSTOP) for pid in _descendants()}
            if found <= self.stopped:
                self._scan_at = _now() + _DEADLINE_MILLISECONDS
            self.stopped |= found

    def _time_left(self) -> int:
        if self._deadline is None:
            return _FOREVER
        return int.from_bytes(os.pread(self._deadline, 8, 0), sys.byteorder) - _now()

    def _is_ending(self, milliseconds: int) -> bool:
        poll = select.poll()
        poll.register(self._control, select.POLLRDHUP)
        return bool(poll.poll(milliseconds))


def main(
    command: list[bytes], env: dict[bytes, bytes], control: int, deadline: int | None = None
) -> bool:
    """Run a command, and report its exit code once no descendant is left.

    With an empty command, the child goes on in Python. The result is true only there.
    """
    if not (freezer := _Freezer(control, deadline)).may_start():
        report(control, -signal.SIGKILL)
        return False
    # Orphans come here and not to init, so none escapes by forking twice or leaving its session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    received: set[int] = set()
    for number in CAUGHT:
        signal.signal(number, lambda number, _: received.add(number))
    started, starting = os.pipe()
    if not (child := os.fork()):
        if command:
            _exec(command, env)
        _go_on([control, deadline, wakeup, wakeup_writer, started, starting])
        return True
    # Until the command has replaced the child, the handlers above would swallow its signals.
    os.close(starting)
    os.read(started, 1)
    codes: dict[int, int] = {}
    try:
        _forward_signals(child, control, wakeup, codes, freezer)
    finally:
        # Children first, since the kernel continues a stopped process group that is orphaned.
        for pid in reversed(_descendants() if freezer.stopped else []):
            _send(pid, signal.SIGKILL)
        # Usually that is all of them. A scan reads every process, and many shims may end at once.
        if child not in codes:
            _send(-child, signal.SIGKILL)
            _wait_for([wakeup], _KILL_MILLISECONDS)
        while _reap(codes):
            # Their ids cannot be reused before `_reap`, so they are safe to kill.
            for pid in _family().get(os.getpid(), ()):
                _send(pid, signal.SIGKILL)
            _wait_for([wakeup], 10)
    # Unless it uses cgroups, Slurm warns of preemption by signalling every process of the job.
    report(control, codes[child], signal.SIGTERM in received and b"SLURM_JOB_ID" in env)
    return False


def report(control: int, exit_code: int, preempted: bool = False) -> None:
    """Tell the agent that no process is left."""
    os.write(control, b"%d %d " % (exit_code, preempted))


def parse_report(written: bytes) -> tuple[int, bool]:
    """The arguments of the first `report`. With none, the fork server has been killed too."""
    exit_code, preempted, *_ = map(int, written.split()[:2] or (-signal.SIGKILL, False))
    return exit_code, bool(preempted)


def kill_session(leader: int) -> bool:
    """Kill the members of a session, and say whether any had yet to end."""
    found = False
    for pid, (state, _, _, session, *_) in _processes():
        if int(session) == leader:
            _send(pid, signal.SIGKILL)
            found |= state != b"Z"
    return found


def _set_apart() -> None:
    if os.isatty(0):
        os.login_tty(0)
    else:
        os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    # If the machine runs out of memory, the kernel should pick work and not the agent.
    if os.access(score := "/proc/self/oom_score_adj", os.W_OK):
        os.write(descriptor := os.open(score, os.O_WRONLY), b"1000")
        os.close(descriptor)


def _go_on(descriptors: list[int | None]) -> None:
    """Leave the child with the signals and descriptors that a new Python would have."""
    _set_apart()
    signal.set_wakeup_fd(-1)
    for number in CAUGHT:
        signal.signal(number, _PYTHON_HANDLERS.get(number, signal.SIG_DFL))
    for descriptor in descriptors:
        if descriptor is not None:
            os.close(descriptor)


def _exec(command: list[bytes], env: dict[bytes, bytes]) -> None:
    try:
        _set_apart()
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        print(f"cannot run {os.fsdecode(command[0])!r}: {cause}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _forward_signals(
    child: int, control: int, wakeup: int, codes: dict[int, int], freezer: _Freezer
) -> None:
    """Pass on signals until it is time to kill whatever is left."""
    sent: set[int] = set()
    signalled: dict[int, bool] = {}
    in_force, quiet = WITHDRAWN, False
    while _reap(codes):
        if child in codes:
            # A wrapper may end at a signal that was meant for what it ran, which needs its time.
            code = codes[child]
            if not (number := in_force or next((n for n in sent if code in (-n, 128 + n)), 0)):
                return
            # Between fork and exec, a handler of its parent's may have swallowed the signal.
            signalled = {pid: was for pid, was in signalled.items() if not was or _is_fork(pid)}
            family = _family()
            orphans = family.get(os.getpid(), [])
            # A filter that outlasts all who could write to it is no mere filter.
            stubborn = quiet and signalled.keys().isdisjoint(orphans)
            targets = orphans if stubborn else _addressees(orphans, number, family, signalled)
            signalled |= _send_all(targets, number)
        patience, group = (_FILTER_MILLISECONDS, 0) if child in codes else (_FOREVER, child)
        ready = freezer.wait_for([wakeup, control], patience, group)
        if ready.get(control) == b"":
            return
        quiet = not ready
        for byte in ready.get(control, b""):
            number, merely = byte & ~MERELY, byte >= MERELY
            in_force = in_force if merely else number
            if number:
                sent.add(number)
                signalled = _deliver(number, merely, child)


def _deliver(number: int, merely: bool, child: int) -> dict[int, bool]:
    """Send a signal to those that it is meant for. One that ends nothing goes to handlers alone."""
    family = _family()
    roots = family.get(os.getpid(), [])
    roots = [child] if child in roots else roots
    handlers = _addressees(roots, number, family, {}, handlers_only=True) if merely else []
    return _send_all(handlers or _addressees(roots, number, family, {}), number)


def _send_all(pids: list[int], number: int) -> dict[int, bool]:
    """Signal some processes, and say of each whether it was still a copy of its parent."""
    were_forks = {pid: _is_fork(pid) for pid in pids}
    for pid in pids:
        _send(pid, number)
    return were_forks


def _addressees(
    pids: list[int],
    number: int,
    family: dict[int, list[int]],
    signalled: dict[int, bool],
    handlers_only: bool = False,
) -> list[int]:
    """Those among some processes and their descendants that a signal is meant for.

    A program that handles it is left to tell its own children. A shell does not, but one with a
    trap has its own plan for those that the signal would kill. A filter such as `tee` is spared,
    since its death would kill whatever writes to it.
    """
    found = []
    for pid in (pid for pid in pids if pid not in signalled):
        handles, is_shell = _handles(pid, number), _link(pid, "exe").rpartition("/")[2] in _SHELLS
        spared = not handles and (handlers_only or _is_filter(pid, is_shell))
        below = family.get(pid, []) if is_shell or not handles else []
        below = _addressees(below, number, family, signalled, handles or spared)
        relays = not (handles or is_shell) and _reads(
            pid, [p for p in below if _handles(p, number)]
        )
        found += below if spared or relays else [pid, *below]
    return found


def _is_filter(pid: int, is_shell: bool) -> bool:
    """A shell with no script or command among its arguments reads those, not data."""
    arguments = _read(pid, "cmdline").split(b"\0")[1:-1]
    reads_script = is_shell and all(word.startswith(b"-") for word in arguments)
    return not reads_script and _link(pid, "fd/0").startswith("pipe:")


def _reads(pid: int, writers: list[int]) -> bool:
    """Whether a process has a pipe that others write their output to, and it does not."""
    pipes = {_link(writer, name) for writer in writers for name in ("fd/1", "fd/2")}
    pipes -= {_link(pid, "fd/1"), _link(pid, "fd/2")}
    try:
        names = os.listdir(f"/proc/{pid}/fd") if pipes else []  # noqa: PTH208
    except OSError:
        return False
    held = {_link(pid, f"fd/{name}") for name in names}
    return any(pipe.startswith("pipe:") for pipe in pipes & held)


def _handles(pid: int, number: int) -> bool:
    mask = _read(pid, "status").partition(b"\nSigCgt:")[2].partition(b"\n")[0]
    return bool(int(mask or b"0", 16) >> (number - 1) & 1)


def _is_fork(pid: int) -> bool:
    fields = _stat(pid).split()
    return bool(fields and int(fields[6]) & _PF_FORKNOEXEC)


def _family() -> dict[int, list[int]]:
    """The children of each process."""
    family: dict[int, list[int]] = {}
    for pid, fields in _processes():
        family.setdefault(int(fields[1]), []).append(pid)
    return family


def _processes() -> list[tuple[int, list[bytes]]]:
    """Each one's id, with its state, parent, process group, session and further fields."""
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))  # noqa: PTH208
    stats = ((pid, _stat(pid)) for pid in pids)
    return [(pid, stat.split(maxsplit=4)) for pid, stat in stats if stat]


def _descendants() -> list[int]:
    """All of the shim's, each before its children."""
    family = _family()
    found = family.pop(os.getpid(), [])
    for pid in found:
        found += family.pop(pid, [])
    return found


def _now() -> int:
    return time.monotonic_ns() // 1_000_000


def _stat(pid: int) -> bytes:
    """The fields that follow a process's name, which may itself hold spaces and brackets."""
    return _read(pid, "stat").rpartition(b") ")[2]


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""


def _link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")  # noqa: PTH115
    except OSError:
        return ""


def _send(pid: int, number: int) -> int:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except (PermissionError, ProcessLookupError):
        pass  # It has ended, or has become another user and can only be waited for.
    return pid


def _wait_for(descriptors: list[int], milliseconds: int) -> dict[int, bytes]:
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
