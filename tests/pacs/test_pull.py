import datetime
import json
import logging
import runpy
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import typer
from archives import Archive
from dicom_writer import (
    LOSSLESS_SYNTAXES,
    abdomen,
    encode,
    make_slices,
    noise_volume,
    save,
    write_series,
)
from nodes import Pacs
from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind as Find
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelGet as Get

from mmrnet.errors import PeerError
from mmrnet.pacs.peers import parse_destination
from mmrnet.pacs.query import discard_pulled, pull, pulled_root

SCRIPT = Path(__file__).parents[2] / "pipelines" / "pacs_batch.py"
MARCH = (datetime.date(2021, 3, 1), datetime.date(2021, 3, 31))
SMALL = noise_volume((32, 32, 2))


def script_succeeds(line):
    script = typer.Typer()
    script.command()(runpy.run_path(str(SCRIPT))["main"])
    return not script([*map(str, line)], standalone_mode=False)


def pull_by(way, orthanc, folder, **options):
    source = parse_destination(orthanc.url if way == "web" else orthanc.address)
    move_to = ("127.0.0.1", orthanc.node_port) if way == "move" else None
    return pull(source, folder, move_to=move_to, **options)


def patients(pulled):
    return sorted(dcmread(next(study.iterdir())).PatientID for study in pulled.fetched)


@pytest.mark.parametrize("way", ["get", "move", "web"])
def test_a_real_study_is_pulled_and_its_results_join_it(
    way, orthanc, real_data, model_folder, tmp_path, caplog
):
    files = sorted((real_data / "ct" / "crlm1004-abdomen").iterdir())
    source = dcmread(files[0])
    orthanc.store(files)
    pacs = orthanc.url if way == "web" else orthanc.address
    line = ["--pull-from", pacs, "--send-to", pacs, "--eligible", "all"]
    line += ["--first", source.StudyDate, "--last", source.StudyDate, "--keep-days", "0"]
    line += ["--model", model_folder, "--out", tmp_path]
    line += ["--move-to", f"127.0.0.1:{orthanc.node_port}"] * (way == "move")
    caplog.set_level(logging.INFO)
    for _ in range(2):
        assert script_succeeds(line)
        assert str(source.PatientName) not in caplog.text
        (row,) = (tmp_path / "results.csv").read_text().splitlines()[1:]
        assert ",ok," in row or ",out-of-domain," in row
        for modality in ("SR", "OT"):
            (result,) = orthanc.instances(Modality=modality)
            assert result["StudyInstanceUID"] == source.StudyInstanceUID
        assert len(orthanc.call("GET", "/studies")) == 1
        assert list((tmp_path / "pulled" / "studies").iterdir()) == []
    events = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    (event,) = (one for one in events if one["event"] == "pulled")
    assert (event["peer"], event["study_uid"], event["images"]) == (
        pacs,
        source.StudyInstanceUID,
        len(files),
    )


@pytest.mark.parametrize("way", ["get", "move", "web"])
def test_files_come_as_stored_privately_and_once(way, orthanc, tmp_path, caplog):
    slices = make_slices(noise_volume((32, 32, 9)), AccessionNumber="ACC1", PatientID="PAT1")
    # This Orthanc is older than HTJ2K.
    syntaxes = [one for one in LOSSLESS_SYNTAXES if one != uid.HTJ2KLossless]
    for dataset, syntax in zip(slices, syntaxes, strict=False):
        orthanc.call("POST", "/instances", data=encode(dataset, syntax))
    orthanc.store(write_series(tmp_path / "b", SMALL, AccessionNumber="ACC2", PatientID="PAT2"))
    caplog.set_level(logging.DEBUG)
    folder = tmp_path / "pulled"

    first = pull_by(way, orthanc, folder, accessions=["ACC1", "ACC*", ""])
    assert (first.failed, first.missing) == ({}, ["ACC*"])
    (study,) = first.fetched
    found = [dcmread(file).file_meta.TransferSyntaxUID for file in study.iterdir()]
    assert len(found) == len(syntaxes)
    assert {one for one in syntaxes if one.is_compressed} < set(found)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))
    for private in ("Example", "19570203", "ACC1", "PAT1", slices[0].StudyInstanceUID):
        assert private not in caplog.text

    assert discard_pulled(folder, keep_days=1) == 0
    assert discard_pulled(folder, keep_days=0) == 1
    assert pull_by(way, orthanc, folder, accessions=["ACC1"]).skipped == [study]
    assert not study.exists()

    orthanc.store(save(slices[-1:], tmp_path / "late"))
    assert pull_by(way, orthanc, folder, accessions=["ACC1"]).fetched == [study]
    assert len(list(study.iterdir())) == 9


@pytest.mark.parametrize("way", ["get", "web"])
def test_a_pacs_that_limits_its_replies_still_gives_every_study(way, orthanc, tmp_path):
    moments = [("20210304", f"{hour:02}3000") for hour in (0, 6, 9, 12, 23)]
    moments += [("20210301", "080000"), ("20210331", "080000"), ("20210401", "080000")]
    for number, (date, time) in enumerate(moments):
        tags = {"PatientID": f"P{number}", "StudyDate": date, "StudyTime": time}
        orthanc.store(write_series(tmp_path / str(number), SMALL, **tags))
    orthanc.start(LimitFindResults=3)
    pulled = pull_by(way, orthanc, tmp_path / "pulled", dates=MARCH)
    assert patients(pulled) == [f"P{number}" for number in range(7)]


def test_a_pacs_that_is_down_or_does_not_know_us_is_an_error(orthanc, tmp_path):
    orthanc.store(write_series(tmp_path / "a", SMALL))
    with pytest.raises(PeerError, match="ORTHANC@"):
        pull(parse_destination(orthanc.address, calling_ae="OTHER"), tmp_path / "p", dates=MARCH)
    orthanc.stop()
    for way in ("get", "web"):
        with pytest.raises(PeerError, match="Cannot reach"):
            pull_by(way, orthanc, tmp_path / "p", dates=MARCH)


@contextmanager
def faulty_pacs(study_uids, images=(), final_status=0x0000):
    """Answer every query alike, claim three images in each series, and send `images`."""

    def on_find(event):
        for study_uid in study_uids:
            match = Dataset()
            match.StudyInstanceUID, match.StudyDate = study_uid, "20210304"
            match.SeriesInstanceUID, match.NumberOfSeriesRelatedInstances = "1.2.3", 3
            yield 0xFF00, match
        yield final_status, None

    def on_get(event):
        yield len(images)
        yield from ((0xFF00, dcmread(file)) for file in images)

    entity = AE("FAULTY")
    entity.add_supported_context(Find)
    entity.add_supported_context(Get)
    entity.add_supported_context(uid.CTImageStorage, scu_role=False, scp_role=True)
    handlers = [(evt.EVT_C_FIND, on_find), (evt.EVT_C_GET, on_get)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        yield parse_destination(f"FAULTY@127.0.0.1:{server.server_address[1]}")
    finally:
        entity.shutdown()


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("listed", "sent", "reason"),
    [("1.2", "1.2", "sent 2 of the 3"), ("1.2", "1.9", "status"), ("../x", "1.2", "no valid UID")],
)
def test_a_study_that_does_not_come_whole_is_absent(tmp_path, listed, sent, reason):
    images = write_series(tmp_path / "a", SMALL, StudyInstanceUID=sent, SeriesInstanceUID="1.2.3")
    with faulty_pacs([listed], images) as source:
        pulled = pull(source, tmp_path / "pulled", dates=MARCH)
    assert reason in pulled.failed[listed]
    assert list((tmp_path / "pulled").glob("*/*")) == []


def test_a_list_that_stays_cut_short_is_an_error(tmp_path):
    with (
        faulty_pacs(["1.1", "1.2"], final_status=0xA700) as source,
        pytest.raises(PeerError, match="cuts its list of studies short"),
    ):
        pull(source, tmp_path, dates=MARCH)


def study_of(count, **tags):
    return make_slices(noise_volume((8, 8, count)), StudyDate="20210304", PatientID="OLD", **tags)


def test_c_move_works_when_the_pacs_stores_under_another_title(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ours = probe.getsockname()
    with Archive(study_of(2), moves_to=ours).dimse() as source:
        pulled = pull(source, tmp_path, dates=MARCH, move_to=ours)
    assert (pulled.failed, patients(pulled)) == ({}, ["OLD"])


@pytest.mark.parametrize("way", [Archive.dimse, Archive.web])
@pytest.mark.parametrize("omits", [(), ("NumberOfSeriesRelatedInstances",)])
def test_no_known_part_of_a_study_is_left_to_be_scored(way, omits, tmp_path):
    images = study_of(4)
    archive = Archive(images[:2], omits=omits)
    with way(archive) as source:
        (study,) = pull(source, tmp_path, dates=MARCH).fetched
        archive.images, archive.withheld = images[:3], 1
        (reason,) = pull(source, tmp_path, dates=MARCH).failed.values()
        assert "sent 2 of the 3" in reason
        assert not study.exists()
        archive.withheld, archive.arriving = 0, images[3:]
        (reason,) = pull(source, tmp_path, dates=MARCH).failed.values()
        assert "still receiving" in reason
        assert not study.exists()
        assert pull(source, tmp_path, dates=MARCH).fetched == [study]
        assert len(list(study.iterdir())) == 4


def test_a_correction_that_the_images_do_not_show_is_an_error(tmp_path):
    archive = Archive(study_of(2))
    with archive.web() as source:
        (study,) = pull(source, tmp_path, dates=MARCH).fetched
        archive.listed_as = {"PatientID": "NEW"}
        for _ in range(2):
            (reason,) = pull(source, tmp_path, dates=MARCH).failed.values()
            assert "images with the old one" in reason
            assert not study.exists()


@pytest.mark.parametrize("way", ["get", "move", "web"])
def test_a_study_is_fetched_again_under_its_corrected_patient(way, orthanc, tmp_path):
    *images, report = study_of(3)
    report.Modality, report.SeriesInstanceUID = "SR", "1.2.3"
    orthanc.store(save([*images, report], tmp_path / "old"))
    (wrong,) = orthanc.call(
        "POST", "/tools/find", json={"Level": "Series", "Query": {"Modality": "CT"}}
    )
    folder = tmp_path / "pulled"
    assert patients(pull_by(way, orthanc, folder, dates=MARCH)) == ["OLD"]

    for image in images:
        image.PatientID = "NEW"
    orthanc.store(save(images, tmp_path / "new"))
    (reason,) = pull_by(way, orthanc, folder, dates=MARCH).failed.values()
    assert "under 2 patient ids" in reason
    assert list(pulled_root(folder).iterdir()) == []

    orthanc.call("DELETE", f"/series/{wrong}")
    again = pull_by(way, orthanc, folder, dates=MARCH)
    assert (again.failed, patients(again)) == ({}, ["NEW"])
    assert pull_by(way, orthanc, folder, dates=MARCH).skipped == again.fetched


def test_a_held_study_is_kept_and_a_corrected_patient_takes_over_the_result(model_folder, tmp_path):
    images = make_slices(*abdomen(slices=24), PatientID="OLD")
    archive, pacs = Archive(images[:6] + images[16:]), Pacs()
    with archive.web() as source, ExitStack() as stack:
        stack.callback(pacs.stop)
        line = ["--pull-from", source, "--send-to", pacs.address, "--eligible", "all"]
        line += ["--first", MARCH[0], "--last", MARCH[1], "--keep-days", 0, "--no-ask-archive"]
        line += ["--model", model_folder, "--out", tmp_path]
        assert script_succeeds(line)
        assert (len(list(tmp_path.glob("pulled/studies/*/*"))), pacs.reports()) == (14, [])
        archive.images = images
        for patient_id in ("OLD", "NEW"):
            for image in images:
                image.PatientID = patient_id
            assert script_succeeds(line)
            assert list(pacs.current()) == [patient_id]
            assert list(tmp_path.glob("pulled/studies/*")) == []
    (row,) = (tmp_path / "results.csv").read_text().splitlines()[1:]
    assert row.startswith("NEW,")
