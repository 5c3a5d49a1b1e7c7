"""The executor of a Ray cluster, whose nodes need no shared filesystem.

Each node runs one `NodeAgent` actor, which wraps a `LocalExecutor`. `JobStaging` copies a job's
files to the node and back.
"""
