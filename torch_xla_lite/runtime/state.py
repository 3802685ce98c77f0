"""The one object that owns the runtime's state. Each part is written only by its own methods."""

from ..compiler.executables import Executables
from .background import BackgroundCompiler
from .bucket_policy import BucketPolicy
from .buckets import Buckets
from .buffers import BufferTable
from .cuts import Cuts
from .early_reads import EarlyReads
from .errors import ErrorQueue
from .executor import Executor
from .expected_buckets import ExpectedBuckets
from .launches import Launches
from .memory import Memory
from .policy import Policy
from .runners.pytorch import FirstTier
from .runners.settled import SettledRunner
from .runners.xla import XlaRunner
from .speculation import Speculation
from .worker import Worker


class Runtime:
    def __init__(self) -> None:
        self.worker = Worker()
        self.buffers = buffers = BufferTable()
        self.errors = errors = ErrorQueue()
        self.memory = Memory(buffers)
        self.executables = Executables()
        self.early_reads = EarlyReads()
        self.launches = launches = Launches(buffers, errors, self.memory, self.early_reads)
        self.speculation = Speculation(buffers, self.memory, self.worker)
        buckets = Buckets(self.executables, self.memory)
        self.expected_buckets = expected = ExpectedBuckets(self.executables)
        self.xla = XlaRunner(
            buffers, self.executables, launches, self.speculation, buckets, expected
        )
        self.background = BackgroundCompiler(self.memory, self.worker)
        self.bucket_policy = BucketPolicy(buffers, self.background, buckets, expected)
        runners = self.xla, SettledRunner(buffers)
        self.policy = Policy(buffers, self.worker, self.background, *runners)
        self.executor = Executor(buffers, errors, launches, self.speculation, self.policy)
        self.first_tier = FirstTier(buffers, errors, self.executor, self.worker)
        self.cuts = Cuts(
            self.worker,
            self.executor,
            launches,
            errors,
            self.speculation,
            self.early_reads,
            self.background,
            self.executables.recompiles,
        )


runtime = Runtime()
