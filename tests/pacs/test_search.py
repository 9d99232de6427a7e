import datetime
import socket

import pytest
from archives import Archive
from dicom_writer import make_slices, noise_volume, save
from nodes import Pacs
from pydicom.uid import generate_uid

from mmrnet.errors import PeerError
from mmrnet.pacs.peers import parse_destination
from mmrnet.pacs.remote import archive_at
from mmrnet.pacs.search import image_counts, studies_between, studies_of

DAY = datetime.date(2021, 3, 4)
both_ways = pytest.mark.parametrize("way", [Archive.dimse, Archive.web])


def images(count=1, **tags):
    return make_slices(noise_volume((8, 8, count)), **tags)


def day_of(count, date="20210304", time="{:02}0000"):
    return [
        images(
            PatientID=f"P{n}",
            StudyInstanceUID=generate_uid(),
            StudyDate=date,
            StudyTime=time.format(n),
        )[0]
        for n in range(count)
    ]


def listed(way, archive):
    with way(archive) as peer:
        return sorted(patient for _, patient in studies_between(archive_at(peer), DAY, DAY))


@both_ways
def test_a_refused_query_is_not_taken_for_an_empty_answer(way):
    with way(Archive(day_of(1), is_busy=True)) as peer:
        for ask in (
            lambda: studies_of(archive_at(peer), ["A1"]),
            lambda: studies_between(archive_at(peer), DAY, DAY),
            lambda: image_counts(peer, "1.2"),
        ):
            with pytest.raises(PeerError, match=r"0xA700|503"):
                ask()


@both_ways
@pytest.mark.parametrize("habit", ["refuses", "ignores"])
@pytest.mark.parametrize("other_days", [0, 2])
def test_one_day_is_listed_where_the_time_cannot_be_searched(way, habit, other_days):
    held = day_of(3) + day_of(other_days, "20210302")
    assert listed(way, Archive(held, **{habit: ("StudyTime",)})) == ["P0", "P1", "P2"]


@both_ways
@pytest.mark.parametrize(
    ("held", "habits"),
    [
        (day_of(5), {"refuses": ("StudyTime",)}),
        (day_of(5), {"ignores": ("StudyTime",)}),
        (day_of(5) + day_of(1, "20210305"), {"ignores": ("StudyTime", "PatientID")}),
        (day_of(5, time="101500"), {}),
        (day_of(1, time="") + day_of(3) + day_of(1, time=""), {}),
    ],
)
def test_a_list_that_may_be_cut_short_in_silence_is_an_error(way, held, habits):
    with pytest.raises(PeerError, match=r"short at 3.*2021-03-04 may be missing"):
        listed(way, Archive(held, limit=3, **habits))


def test_a_round_number_is_not_trusted_when_no_other_query_can_check_it():
    archive = Archive(day_of(12), limit=10, ignores=("StudyTime", "PatientID"))
    with pytest.raises(PeerError, match="short at 10"):
        listed(Archive.dimse, archive)


def two_series_and_a_report():
    held = images(3, StudyInstanceUID="1.2", SeriesInstanceUID="1.2.1")
    held += images(2, StudyInstanceUID="1.2", SeriesInstanceUID="1.2.2")
    report = images(StudyInstanceUID="1.2", SeriesInstanceUID="1.2.3", SeriesNumber=9901)
    report[0].Modality = "SR"
    return held + report + images(StudyInstanceUID="1.3", SeriesInstanceUID="1.3.1")


@both_ways
@pytest.mark.parametrize("omits", [(), ("NumberOfSeriesRelatedInstances",), ("Modality",)])
def test_images_are_counted_by_series(way, omits):
    with way(Archive(two_series_and_a_report(), omits=omits)) as peer:
        assert image_counts(peer, "1.2") == {"1.2.1": 3, "1.2.2": 2}
        assert image_counts(peer, "1.9") == {}


@both_ways
@pytest.mark.parametrize("refuses", [("IMAGE",), ("SERIES",), ("STUDY", "SERIES")])
def test_an_archive_that_will_not_count_gives_none(way, refuses):
    omits = ("NumberOfSeriesRelatedInstances",)
    with way(Archive(two_series_and_a_report(), omits=omits, refuses=refuses)) as peer:
        assert image_counts(peer, "1.2") is None


def test_a_node_that_only_stores_gives_none_and_one_that_is_down_or_silent_an_error():
    pacs = Pacs()
    assert image_counts(parse_destination(pacs.address), "1.2") is None
    pacs.stop()
    with pytest.raises(PeerError, match="Cannot reach"):
        image_counts(parse_destination(pacs.address), "1.2")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(PeerError):
        address = f"PACS@127.0.0.1:{silent.getsockname()[1]}"
        image_counts(parse_destination(address, timeout_s=0.2), "1.2")


def test_orthanc_counts_for_a_caller_that_it_knows(orthanc, tmp_path):
    orthanc.start(DicomAlwaysAllowStore=True)
    orthanc.store(save(two_series_and_a_report(), tmp_path))
    for peer in map(parse_destination, (orthanc.address, orthanc.url)):
        assert image_counts(peer, "1.2") == {"1.2.1": 3, "1.2.2": 2}
        assert image_counts(peer, "1.9") == {}
    assert image_counts(parse_destination(orthanc.address, calling_ae="OTHER"), "1.2") is None
