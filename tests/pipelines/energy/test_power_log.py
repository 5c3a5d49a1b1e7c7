import re
import time

import pytest

from lpsearch.blocks import InputError
from lpsearch.pipelines.energy import power_log
from lpsearch.pipelines.energy.power_csv import PowerCsvParser
from lpsearch.pipelines.energy.power_log import PowerLog

from ...support import fake_meters

HWINFO = (
    'Date,Time,"PL1 Power Limit [W]","CPU Package Power [W]","GPU Power [W]","Temp [°C]",\n'
    "22.3.2025,23:59:59.5,45.0,5.25,80.5,50,\n23.3.2025,0:0:1.5,45.0,6.5,90.0,51,Yes,\n"
    'Date,Time,"PL1 Power Limit [W]","CPU Package Power [W]","GPU Power [W]","Temp [°C]",\n'
    ",,CPU [#0]: Intel,CPU [#0]: Intel,GPU [#0]: NVIDIA,GPU [#0]: NVIDIA,\n"
)


def parse_log(text, column=None, device="cpu"):
    lines = text.splitlines()
    parser = PowerCsvParser("log.csv", lines, column, device)
    rows = parser.parse_lines(lines)
    return [(round(row.seconds - rows[0].seconds, 3), round(row.watts, 6)) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        HWINFO,
        "time,watts\n0,5.25\n2,6.5",
        "Meter UM25C, time of export 12:00\n\nTime (s);Power (W);Energy (Wh)\n0;5,25;1\n\n2;6,5;2",
        "timestamp\tpower_mW\n1742679409335\t5250\n1742679411335\t6500",
        "time [ms];power [mW]\n1.000.000;5.250,0\n1.002.000;6 500",
        "elapsed_ms,Power,Power factor\n500,5.25,1\n2500,6.5,1",
        "timestamp, power.draw [W]\n2025/03/22 14:00:00.1, 5.25 W\n2025/03/22 14:00:02.1, 6.50 W",
        "datetime,W\n2025-03-22T14:00:59+01:00,5.25\n2025-03-22T14:01:01+01:00,6.5",
        'Date,Time,Watts\n3/4/25,12:59:59 PM,"5,25"\n3/4/25,1:00:01 PM,"6,5"',
    ],
)
def test_log_formats_parse_to_the_same_samples(text):
    assert parse_log(text) == [(0, 5.25), (2, 6.5)]


def test_hwinfo_column_defaults_to_the_device_total():
    assert (
        parse_log(HWINFO, device="cuda:0") == parse_log(HWINFO, "gpu power") == [(0, 80.5), (2, 90)]
    )


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("time,In [W],Out [W]\n0,1,2", None, r"several.*\n  In \[W\]\n  Out \[W\]$"),
        ("time,P [W],P [W]\n0,1,2", "P [W]", r"\n  P \[W\] #1\n  P \[W\] #2$"),
        ("time,volts\n0,5", None, "no column in watts"),
        (HWINFO, "Temp [°C]", "is in °C, not watts"),
        ("0,5.25\n2,6.5", None, "no header"),
        ("time,watts\n0,5,25", None, "more cells than column names"),
        ('time,mW\n0,"5,250"', None, "decimal comma or a thousands comma"),
    ],
)
def test_ambiguous_log_is_an_error_that_names_the_cause(text, column, message):
    with pytest.raises(InputError, match=message):
        parse_log(text, column)


COLUMNS_BY_SCALE = {
    1e-6: "Power (\u00b5W)|Power [\u03bcW]|power_uW|power \u00b5W|microwatts|Power (micro-watts)"
    "|Power/\u00b5W|power\u00b5W|Power (\u00b5 W)|POWER_UW|Power (\u00b5Watt)",
    1e-3: "Power (milli-Watts)|milli watts|power_mw|powerMilliwatts|POWER_MW|powermW|powerMw"
    "|Power in mW|milli_watts|mWatts|Power (m W)|Power (avg mW)|Watts (milli)|power_mw_avg"
    "|Power <mW>|mWPower",
    1e3: "kW|Power (KW)|Kilowatts|kilo-watt",
    1: "W|Watts (avg)|PowerW|Phase C W|power_w|+3.3V Power (sum) [W]|PCIe x16 [W]|power|cpuWatts"
    "|ch1_w|Power (W) (avg)|Power draw [W]",
}


@pytest.mark.parametrize(
    ("column", "scale"),
    [(name, scale) for scale, names in COLUMNS_BY_SCALE.items() for name in names.split("|")],
)
def test_unit_in_column_name_scales_values(column, scale):
    assert parse_log(f"time,{column},Energy (W h)\n0,5000,1") == [(0, pytest.approx(5000 * scale))]


@pytest.mark.parametrize(
    "cell", ["5e6 \u00b5W", "5000000\u03bcW", "5000 milli-Watts", "5000mW", "0.005 kW", "5 watts"]
)
def test_unit_in_cell_scales_value(cell):
    assert parse_log(f"time,power\n0,{cell}") == [(0, 5)]


def test_thousands_separator_applies_to_the_whole_column():
    assert parse_log("time;uW\n0;980.750\n1;5.250.000") == [(0, 0.98075), (1, 5.25)]


def test_unit_column_scales_values():
    assert parse_log("time,value,unit\n0,5000,mW\n1,6,W", "value") == [(0, 5), (1, 6)]


@pytest.mark.parametrize("is_selected", [False, True])
@pytest.mark.parametrize(
    "unit",
    [
        "dBm",
        "cW",
        "x0.1 W",
        "0.1W",
        "\ufffdW",
        "?W",
        "\u00c2\u03bcW",
        "MW",
        "mWh",
        "centi-watts",
        "hp",
        "raw",
        "milli",
    ],
)
@pytest.mark.parametrize("template", ["Power ({})", "power_{}"])
def test_unknown_unit_in_column_name_is_an_error(template, unit, is_selected):
    column = template.format(unit)
    with pytest.raises(InputError, match=rf"is in .*{re.escape(unit[-3:])}.*, not watts"):
        parse_log(f"time,{column}\n0,5", column if is_selected else None)


@pytest.mark.parametrize("unit", ["V", "dBm", "\ufffdW", "%", "Wh"])
def test_unknown_unit_in_cell_is_an_error(unit):
    with pytest.raises(InputError, match=f"is in {unit}, not watts"):
        parse_log(f"time,watts\n0,3 {unit}")


def test_power_limit_is_not_selected_by_default():
    assert parse_log("time,Power,Power limit [W]\n0,5,45") == [(0, 5)]


def format_gpu_log(id_column, ids, poll_count=4):
    """Return nvidia-smi output in which GPU number n draws 100 * (n + 1) W."""
    rows = [
        f"2025/03/22 14:00:{poll + 0.1 + 0.002 * gpu:06.3f}, {id_}, {100 * (gpu + 1)}.00 W"
        for poll in range(poll_count)
        for gpu, id_ in enumerate(ids)
    ]
    return "\n".join([f"timestamp, {id_column}, power.draw [W]", *rows])


@pytest.mark.parametrize(
    ("id_column", "ids"),
    [
        ("index", ["0", "1"]),
        ("index", list("01234567")),
        ("uuid", ["GPU-1a", "GPU-2b"]),
        ("name", ["NVIDIA A100", "NVIDIA H100"]),
        ("pci.bus_id", ["00000000:01:00.0", "00000000:02:00.0"]),
        ("serial", ["1320221", "1320222"]),
        ("Sensor ID", ["1", "2", "3"]),
        ("Kanal", ["links", "rechts"]),
    ],
)
def test_each_listed_choice_selects_one_device(id_column, ids):
    text = format_gpu_log(id_column, ids)
    with pytest.raises(InputError, match="several devices") as error:
        parse_log(text)
    choices = str(error.value).split("\n  ")[1:]
    assert choices == [f"power.draw [W] {id_column}={id_}" for id_ in ids]
    for gpu, choice in enumerate(choices):
        assert parse_log(text, choice) == [(poll, 100 * (gpu + 1)) for poll in range(4)]


def test_filter_without_matching_rows_lists_the_choices():
    with pytest.raises(InputError, match=r"no readings.*\n.* index=0\n.* index=1$"):
        parse_log(format_gpu_log("index", "01"), "power.draw index=2")


def test_indistinguishable_gpus_are_an_error():
    with pytest.raises(InputError, match=r"2 rows for each poll.*timestamp,index,power"):
        parse_log(format_gpu_log("name", ["NVIDIA H100"] * 2))


def test_devices_are_detected_in_rows_after_the_header_was_read():
    header, *rows = format_gpu_log("index", "01").splitlines()
    parser = PowerCsvParser("log.csv", [header], None, None)
    parser.parse_lines(rows[:2])
    with pytest.raises(InputError, match="several devices"):
        parser.parse_lines(rows[2:])


@pytest.mark.parametrize(
    "format_row",
    [
        lambda n: f"{n / 10},{n}",  # row counter
        lambda n: f"{n / 10},{n % 25}",  # row counter that restarts
        lambda n: f"{n // 2},0",  # timestamps truncated to 1 s
        lambda n: f"{n // 2 / 10},0",  # and to 0.1 s
        lambda n: f"{n / 1000:.3f},0",  # 1 kHz
    ],
)
def test_rows_of_one_device_are_one_series(format_row):
    text = "\n".join(["time,index,watts", *(f"{format_row(n)},5" for n in range(60))])
    assert [watts for _, watts in parse_log(text)] == [5] * 60


@pytest.mark.parametrize(("number", "column"), [(1, None), (2, None), (3, "CPU 封装功率 [W]")])
def test_real_hwinfo_logs_parse(shared_data, number, column):
    content = (shared_data / "power-logs" / f"hwinfo-{number}.CSV").read_bytes()
    rows = parse_log("\n".join(power_log._decode_lines(content)), column)
    assert len(rows) == 40
    assert rows[-1][0] == pytest.approx(78, abs=2)
    assert all(5 < watts < 150 for _, watts in rows)


def test_stale_or_missing_log_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(power_log, "ROW_TIMEOUT_S", 0)
    (tmp_path / "log.csv").write_text("time,watts\n0,5\n0.1,5\n")
    with pytest.raises(InputError, match="no new row"):
        PowerLog(tmp_path / "log.csv", None, "cpu")
    with pytest.raises(InputError, match="Cannot read --power-log"):
        PowerLog(tmp_path / "absent.csv", None, "cpu")


@pytest.mark.parametrize("units_per_second", [1 / 86_400, 1e6])
def test_wrong_time_unit_is_an_error(tmp_path, supply, units_per_second):
    with (
        fake_meters.run_power_logger(
            tmp_path / "log.csv", supply, lambda seconds: seconds * units_per_second
        ),
        pytest.raises(InputError, match="Log clock times or seconds"),
    ):
        PowerLog(tmp_path / "log.csv", None, "cpu")


def test_rows_are_aligned_by_arrival_time_regardless_of_clock_offset(tmp_path, supply):
    def format_time(seconds):
        return time.strftime("%X", time.gmtime(86_399 + seconds)) + f"{seconds % 1:.3f}"[1:]

    with fake_meters.run_power_logger(tmp_path / "log.csv", supply, format_time):
        log = PowerLog(tmp_path / "log.csv", None, "cpu")

        def hold_power(watts):
            supply.set_watts(watts)
            time.sleep(0.6)
            return time.monotonic() - 0.4, time.monotonic() - 0.1

        attempts = (log.read_power_samples([hold_power(3), hold_power(7)]) for _ in range(10))
        assert [[3, 3, 3], [7, 7, 7]] in attempts
