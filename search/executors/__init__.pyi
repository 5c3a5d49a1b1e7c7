from .base import Executor as Executor
from .factory import open_executor as open_executor
from .job import Job as Job
from .job import JobError as JobError
from .job import OutOfMemoryError as OutOfMemoryError
from .job import WorkerError as WorkerError
