import itertools

from lpsearch.search import Observer, write_report
from lpsearch.search.analysis.results import load_results
from lpsearch.search.reporting import callback
from lpsearch.search.reporting.callback import ReportCallback, get_report_path
from lpsearch.search.reporting.model_details import MAX_TRIALS
from lpsearch.search.reporting.resource_usage import compute_resource_usage
from lpsearch.search.storage.study_storage import StudyStorage

from ...support.study_factory import StudyFactory


def read_report_text(study):
    return get_report_path(study).read_text(encoding="utf-8").partition("</main>")[0]


def test_report_is_rate_limited_and_always_written_on_finish(tmp_path, monkeypatch):
    factory, now = StudyFactory(tmp_path), [0.0]
    monkeypatch.setattr("lpsearch.pipelines.utils.rate_limiter.monotonic", lambda: now[0])
    report_callback = ReportCallback(Observer())
    report_callback.on_progress(factory.storage)
    assert "snapshot" in read_report_text(
        factory.storage
    ) and "No trial has finished yet." in read_report_text(factory.storage)

    factory.add_scored_trial(1.0, 0.3)
    report_callback.on_progress(factory.storage)
    assert "made-up/0" not in read_report_text(factory.storage)
    now[0] += 60
    report_callback.on_progress(factory.storage)
    assert "made-up/0" in read_report_text(factory.storage)

    get_report_path(factory.storage).unlink()
    now[0] += 60
    report_callback.on_progress(factory.storage)
    assert not get_report_path(factory.storage).exists()
    report_callback.on_finish(factory.storage)
    assert "snapshot" not in read_report_text(factory.storage)
    assert "no fair comparison" in read_report_text(factory.storage)


def test_slow_report_takes_under_two_percent_of_the_time(tmp_path, monkeypatch):
    factory, now, writes = StudyFactory(tmp_path), [0.0], []
    changes = map(str, itertools.count())

    def write_slowly(study, in_progress):
        writes.append(now[0])
        now[0] += 3

    monkeypatch.setattr("lpsearch.pipelines.utils.rate_limiter.monotonic", lambda: now[0])
    monkeypatch.setattr(callback, "compute_file_signature", lambda paths: next(changes))
    monkeypatch.setattr(callback, "_write_page", write_slowly)
    report_callback = ReportCallback(Observer())
    while now[0] < 3600:
        report_callback.on_progress(factory.storage)
        now[0] += 1
    assert 0.01 < 3 * len(writes) / 3600 < 0.02


def test_write_failure_is_reported_and_not_raised(tmp_path):
    factory, observer, messages = StudyFactory(tmp_path), Observer(), []
    observer.say = messages.append
    get_report_path(factory.storage).mkdir()
    ReportCallback(observer).on_finish(factory.storage)
    assert "The report could not be written" in messages[0]


def test_writing_report_does_not_change_study_order(tmp_path):
    StudyFactory(tmp_path, "old").add_random_trials(3)
    StudyFactory(tmp_path, "new")
    assert write_report("old", root=tmp_path) == tmp_path / "studies/old/report.html"
    assert StudyStorage.list_names(tmp_path) == ["old", "new"]


def test_resource_usage_counts_each_training_once(tmp_path):
    factory = StudyFactory(tmp_path)
    factory.add_scored_trial(2.0, 0.3, trial=factory.add_scored_trial(2.0, 0.1, epochs=1))
    factory.add_scored_trial(1.0, 0.3, trial=0, dtype="int8")
    factory.add_scored_trial(2.0, 0.1, epochs=1)
    usage = compute_resource_usage(factory.storage, load_results(factory.storage))
    assert (usage.epoch_count, usage.train_seconds) == (5, 10)
    assert usage.train_joules == {("CPU", "rapl"): 35}
    assert usage.status_counts == {"finished": 1, "screened": 1}


def test_resource_usage_counts_variants_apart_from_trials(tmp_path):
    factory = StudyFactory(tmp_path)
    factory.add_size_curve(factory.add_trial(), 2.0, 0.3, [32, 64])
    factory.add_size_curve(factory.add_continuation(0, epochs=8), 2.0, 0.4, [32, 64])
    usage = compute_resource_usage(factory.storage, load_results(factory.storage))
    assert usage.status_counts == {"finished": 2}
    assert (usage.epoch_count, usage.inherited_count, usage.variant_count) == (12, 1, 10)


def test_report_has_details_of_a_bounded_number_of_trials(tmp_path):
    factory = StudyFactory(tmp_path)
    for index in range(MAX_TRIALS + 5):
        trial = factory.add_trial_with_choices(neck_width=16 + 8 * index)
        factory.add_scored_trial(2.0 + 2 * index, 0.11 + index / 50, trial)
        factory.add_variant(trial, 1.0 + 2 * index, 0.1 + index / 50, 64, has_file=False)
    write_report(root=tmp_path)
    text = read_report_text(factory.storage)
    assert text.count("<h4>Training loss") == MAX_TRIALS
    assert text.count('<b title="made-up/') == 2 * (MAX_TRIALS + 5)
    assert not list(tmp_path.rglob("*.onnx"))
