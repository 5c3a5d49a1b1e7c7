"""Training of one candidate. The entry point is `job.run_training_job`."""
