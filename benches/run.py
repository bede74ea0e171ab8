"""Carry out a plan: each workload on each server in turn, beside bare llama.cpp."""

import platform
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from tqdm import tqdm

from benches import short_passes
from benches.agent import REPLY_TOKENS, TOOLS, Agent, Probe, Scene
from benches.client import WorkloadError
from benches.limit import BareModel, Limit
from benches.plan import SPEED_CONTEXT_TOKENS, Plan
from benches.results import Figure, Results, Row, Sample
from benches.servers import Launch, Server
from benches.speed import GPU_SHAPES, SHAPES, SPEED_TESTS
from benches.token_counter import TokenCounter
from benches.workloads import WORKLOADS
from strata.errors import StartupError

# Between a timed reply and the next request: about what the quickest tool takes.
TOOL_SECONDS = 0.02


def describe_setup(plan: Plan) -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    return {
        "processor": f"{named[1] if named else platform.machine()}, {psutil.cpu_count()} CPUs",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()}, Python {platform.python_version()}",
        "versions": ", ".join(f"{n} {version(n)}" for n in ("strata-server", "llama-cpp-python")),
        "threads": str(plan.threads),
        "rounds": str(plan.rounds),
    }


class Stage:
    """One model at one context length. Its servers start cold, when they are first needed."""

    def __init__(self, plan: Plan, model: Path, scene: Scene, scratch: Path) -> None:
        self.scene, self._plan = scene, plan
        self.servers: dict[str, Server] = {}
        self.bare = BareModel(model, plan.threads) if plan.measure_limit else None
        # llama-server shares no cells between its slots, so four agents each need their own.
        room = 2 * scene.context_tokens + max(8, plan.rounds + 1) * REPLY_TOKENS
        if model.stem == "thin":
            room = 2 * short_passes.PREPARED_TOKENS
        self._launch = Launch(
            model=model,
            ctx_size=min(room, scene.counter.trained_tokens),
            threads=plan.threads,
            scratch=scratch,
        )

    def agent(self, server: str, workload: str) -> Agent:
        if server not in self.servers:
            self.servers[server] = self._plan.entrants[server].make(server, self._launch)
        return Agent(self.servers[server], self.scene, workload, self._plan.pause_seconds)

    def close(self) -> None:
        with ExitStack() as stack:
            for resource in filter(None, [self.bare, *self.servers.values()]):
                stack.callback(resource.close)


class Run:
    def __init__(self, plan: Plan, folder: Path, save: Callable[[Results], None]) -> None:
        """`save` is called after each workload, so that an interrupted run keeps its results."""
        self._plan, self._folder, self._save = plan, folder, save
        self.results = Results(describe_setup(plan))
        self._counter = cache(lambda model: TokenCounter(model, TOOLS))
        self._progress = tqdm(
            total=plan.turns(), bar_format="{n_fmt}/{total_fmt} {bar:20} {elapsed} {desc}"
        )

    def execute(self) -> Results:
        plan = self._plan
        with self._progress:
            for tokens in plan.contexts:
                if workloads := plan.servers_of(WORKLOADS):
                    with self._stage(f"{tokens:,} tokens", "fixture", tokens) as stage:
                        for number, (workload, servers) in enumerate(workloads.items()):
                            # No server always goes first.
                            self._workload(stage, workload, servers[:: -1 if number % 2 else 1])
            tests = plan.servers_of(SPEED_TESTS)
            for kind, names in groupby(tests, lambda name: SPEED_TESTS[name].model):
                self._speed_tests(kind, {name: tests[name] for name in names})
        return self.results

    def _speed_tests(self, kind: str, tests: dict[str, list[str]]) -> None:
        tokens = short_passes.CONTEXT_TOKENS if kind in SHAPES else SPEED_CONTEXT_TOKENS
        every = list(dict.fromkeys(chain(*tests.values())))
        # A GPU has room for one server at a time.
        for group in [[server] for server in every] if kind in GPU_SHAPES else [every]:
            with self._stage(f"speed on the {kind} model", kind, tokens) as stage:
                for name, servers in tests.items():
                    self._speed_test(stage, name, [s for s in servers if s in group])

    @contextmanager
    def _stage(self, name: str, kind: str, tokens: int) -> Iterator[Stage]:
        self._progress.set_description_str(f"{name}: setting up")
        model = self._plan.models[kind]()
        self.results.setup[f"{kind} model"] = model.name
        counter = self._counter(model)
        if tokens >= counter.trained_tokens:
            raise StartupError(
                f"{model.name} holds {counter.trained_tokens} tokens: see --contexts"
            )
        scene = Scene(counter, tokens, self._plan.floor_tokens)
        with (
            TemporaryDirectory(dir=self._folder) as scratch,
            closing(Stage(self._plan, model, scene, Path(scratch))) as stage,
        ):
            yield stage
            commands = self.results.commands.setdefault(name, {})
            commands |= {n: server.description for n, server in stage.servers.items()}
            self._save(self.results)

    @contextmanager
    def _turn(self, label: str) -> Iterator[None]:
        self._progress.set_description_str(label)
        try:
            yield
        except (WorkloadError, TimeoutError, psutil.Error) as error:
            self.results.failures.append(f"{label}: {' '.join(str(error).split())}")
            self._progress.write(self.results.failures[-1])
        self._progress.update()

    def _workload(self, stage: Stage, workload: str, servers: list[str]) -> None:
        by_server: dict[str, Row] = {}
        order = list(self._plan.entrants).index
        for lap in range(WORKLOADS[workload].laps):
            for server in servers[:: -1 if lap % 2 else 1]:
                bare = stage.bare if server == min(servers, key=order) and not lap else None
                with self._turn(f"{stage.scene.context_tokens:,} tokens, {workload}, {server}"):
                    agent = stage.agent(server, workload)
                    agent.lap = lap
                    row = self._measure(agent, bare)
                    if by_server.setdefault(server, row) is not row:
                        by_server[server].samples += row.samples
        rows = sorted(by_server.values(), key=lambda row: order(row.server))
        for row in rows:
            row.limit = rows[0].limit
        self.results.rows += rows
        self._save(self.results)

    def _measure(self, agent: Agent, bare: BareModel | None) -> Row:
        server, limits = agent.server, []
        row = Row(agent.scene.context_tokens, agent.name, server.name)

        def time_the_limit(probe: Probe) -> None:
            """Between the rounds, since a shared machine's speed drifts within seconds."""
            time.sleep(TOOL_SECONDS)
            with server.frozen():
                if bare and (extent := probe.extent()).floor_tokens:
                    limits.append(bare.limit(extent))

        agent.after_probe = time_the_limit
        with server.running_alone() as usage:
            before = server.metrics().get("read_ahead_tokens")
            WORKLOADS[agent.name].run(agent, self._plan.rounds)
            after = server.metrics().get("read_ahead_tokens")
        if before is not None and after is not None:
            # A restart sets the counter back to zero.
            ahead = after - before if after >= before else after
            row.read_ahead_tokens = ahead / len(agent.probes)
        row.limit = Limit.median_of(limits) if limits else None
        row.peak_memory_bytes, row.written_bytes = usage.peak_memory_bytes, usage.written_bytes
        for probe in agent.probes:
            extent, reply = probe.extent(), probe.reply
            timing = reply.read_tokens, reply.first_token_seconds
            row.samples.append(Sample(extent.held_tokens, extent.floor_tokens, *timing))
        return row

    def _speed_test(self, stage: Stage, test: str, servers: list[str]) -> None:
        values: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        model = SPEED_TESTS[test].model
        prefix = f"`{model}`, " if model in SHAPES else ""
        for lap in range(self._plan.laps(test)):
            for server in servers[:: -1 if lap % 2 else 1]:
                with self._turn(f"{test}, {server}"):
                    agent = stage.agent(server, f"{test} {lap}")
                    agent.lap = lap
                    with agent.server.running_alone():
                        figures = SPEED_TESTS[test].run(agent, self._plan.rounds)
                    for name, value in figures.items():
                        values[prefix + name, server][lap] = value
        self.results.figures += [Figure(*key, laps) for key, laps in values.items()]
        self._save(self.results)
