import gzip

import polars as pl
from graphs import make_synthetic_graph, write_triples

import kgcover
from kgcover.ingestion.inbox import ingest_file, scan_inbox
from kgcover.workspace.scaffold import update_settings


def test_inbox_ingests_complete_files_and_rejects_or_defers_others(empty_workspace):
    inbox_directory = empty_workspace.root / "inbox"
    complete_content = write_triples(
        inbox_directory / "good.tsv", make_synthetic_graph().stable_triples
    ).read_bytes()
    for name, content in {
        "again.tsv": complete_content,
        "truncated.tsv": complete_content[:-2],
        "truncated.tsv.gz": gzip.compress(complete_content)[:-30],
        "x.tsv.part": complete_content,
    }.items():
        (inbox_directory / name).write_bytes(content)
    assert scan_inbox(empty_workspace)[0] == []
    update_settings(empty_workspace, {"schedule.settle_seconds": 0})
    with (inbox_directory / "open.tsv").open("w"):
        ready, waiting = scan_inbox(empty_workspace)
    assert {result.file for result in waiting} == {"open.tsv", "x.tsv.part"}
    results = [ingest_file(empty_workspace, path) for path in ready]
    assert sorted(result.added for result in results) == [0, 0, 0, 200]
    assert {path.name for path in (inbox_directory / "done").iterdir()} == {"good.tsv", "again.tsv"}
    assert "may be truncated" in (inbox_directory / "rejected/truncated.tsv.reason.txt").read_text()
    assert (inbox_directory / "rejected/truncated.tsv.gz").exists()
    assert kgcover.status(empty_workspace)["facts"] == 200


def test_inbox_options_apply_by_subdirectory_and_pattern(empty_workspace):
    options = {
        "Drugs": {"source": "drugs", "snapshot": True, "confirm": True},
        "gone/*.txt": {"retract": True, "separator": "space", "confirm": True},
        "*_nodes.*": {"names": True},
        "*.parquet": {"columns": {"head": "drug", "predicate": 3, "tail": "illness"}},
    }
    update_settings(
        empty_workspace, {"schedule.settle_seconds": 0, "schedule.inbox_options": options}
    )
    inbox_directory = empty_workspace.root / "inbox"

    def ingest(name, text=None):
        (inbox_directory / name).parent.mkdir(parents=True, exist_ok=True)
        if text:
            (inbox_directory / name).write_text(text)
        ready, waiting = scan_inbox(empty_workspace)
        (result,) = [ingest_file(empty_workspace, path) for path in ready] + waiting
        assert result.file == name
        return result

    assert ingest("drugs/a.tsv", "a\tp\tb\nb\tp\tc\n").added == 2
    pl.DataFrame({"drug": ["a"], "illness": ["d"], "how": ["p"]}).write_parquet(
        inbox_directory / "x.parquet"
    )
    assert ingest("x.parquet").added == 1
    assert ingest("drugs/a.tsv", "a\tp\tb\n").retracted == 1
    assert ingest("gone/x.txt", "a p d\n").retracted == 1
    assert ingest("x_nodes.csv", "id,name\na,Alder\n").named == 1
    assert kgcover.status(empty_workspace)["facts"] == 1
    assert len(list((inbox_directory / "done/drugs").iterdir())) == 2
    for name, text, cause in [
        ("readme.txt", "Put files here, one at a time, and wait.\n", "sentences"),
        ("hello.txt", "Dear all, see below, thanks\n", "shares almost no"),
        ("b.csv", "A,p,b\n", "--similar same"),
        ("c.nt", "<urn:a> <urn:p> <urn:b> .\n" * 9 + "<urn:a> <urn:p> <urn:", "truncated"),
    ]:
        assert ingest(name, text).status == "rejected"
        assert cause in (inbox_directory / f"rejected/{name}.reason.txt").read_text()
    assert "no pattern for its directory" in ingest("other/a.tsv", "a\tp\te\n").reason
    assert kgcover.status(empty_workspace)["facts"] == 1
