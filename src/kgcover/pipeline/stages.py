"""The stages of dvc.yaml. Each reads only its deps and params, and writes only its outs.

A stage may run in its own process, so each imports its heavy libraries lazily.
"""

import logging
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kgcover.common.files import (
    compute_checksum,
    compute_code_version,
    compute_fingerprint,
    read_json,
    write_json,
    write_parquet,
)
from kgcover.common.formatting import format_name_and_label
from kgcover.common.tensor_files import save_tensors
from kgcover.data.queries import Queries
from kgcover.data.review_decisions import read_decisions
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError, KgcoverError, format_suggestion
from kgcover.registry.manifest import (
    SCORE_FILES,
    DataDocsDirectory,
    ReleaseFile,
    UnanswerableCounts,
)
from kgcover.registry.store import Release
from kgcover.settings import Settings
from kgcover.workspace.dvc import PIPELINE_FILE
from kgcover.workspace.paths import Workspace

if TYPE_CHECKING:
    from kgcover.scoring.score_cache import ScoreCache

logger = logging.getLogger(__name__)

# Limits on the validation queries that get a score profile: their count, and queries * entities.
MAX_PROFILED_QUERIES = 20_000
MAX_PROFILED_SCORES = 10**9

HOLDOUT_FILE = "holdout.safetensors"
HOLDOUT_TYPES_FILE = "holdout_types.safetensors"


@dataclass(frozen=True)
class PrecomputedSplit:
    """The files of a split, and the settings and cut-offs that it was computed with.

    It is kept on disk, so that it takes no memory during training.
    """

    directory: Path
    settings: Settings
    cutoffs: Cutoffs


@dataclass(frozen=True)
class StageContext:
    """The inputs of a stage, and the directory of its files.

    Attributes:
        reused_release: The name of the release whose model the plan reuses, or "" for none.
        precomputed_split: The plan's split, if it is already computed.
    """

    workspace: Workspace
    settings: Settings
    cutoffs: Cutoffs
    output_directory: Path
    reused_release: str = ""
    precomputed_split: PrecomputedSplit | None = None

    @classmethod
    def from_workspace(
        cls,
        workspace: Workspace,
        reused_release: str,
        precomputed_split: PrecomputedSplit | None = None,
    ) -> StageContext:
        """Create the context that builds the workspace's candidate.

        Raises:
            InputError: If dvc.yaml is from an earlier version of kgcover.
        """
        pipeline_yaml = (workspace.root / PIPELINE_FILE).read_bytes()
        if b"stage tune" in pipeline_yaml and ReleaseFile.LAYOUT.encode() not in pipeline_yaml:
            raise InputError(
                "dvc.yaml is from an earlier version of kgcover. Run `kgcover upgrade`."
            )
        workspace.candidate_directory.mkdir(exist_ok=True)
        return cls(
            workspace,
            workspace.read_settings(),
            workspace.read_cutoffs(),
            workspace.candidate_directory,
            reused_release,
            precomputed_split,
        )

    def get_path(self, file_name: str) -> Path:
        return self.output_directory / file_name


def run_split_stage(context: StageContext) -> None:
    """Assign each triple a role, reusing a precomputed split if its settings and cut-offs match."""
    from kgcover.data.triple_log import TripleLog
    from kgcover.pipeline.splitting import create_splitter, make_split

    logger.info("Splitting the triples.")
    batches = context.workspace.batches
    precomputed = context.precomputed_split
    inputs = context.workspace.fingerprint_inputs(context.cutoffs)
    cutoffs = context.cutoffs.pin_batches(batches)
    if precomputed and (precomputed.settings, precomputed.cutoffs) == (context.settings, cutoffs):
        for path in precomputed.directory.iterdir():
            shutil.copyfile(path, context.get_path(path.name))
    else:
        log = TripleLog.read(batches, cutoffs.training.excluded_batches)
        splitter = create_splitter(context.workspace, log, context.settings, cutoffs)
        make_split(splitter, batches.read_nodes(), context.settings).save(context.output_directory)
    write_parquet(context.get_path(ReleaseFile.REVIEW_DECISIONS), read_decisions(batches.directory))
    write_json(context.get_path("inputs.json"), inputs)


def run_check_stage(context: StageContext) -> None:
    """Validate the integrity of the split, and raise KgcoverError if an expectation fails."""
    from kgcover.validation.integrity import count_integrity_violations
    from kgcover.validation.suites import validate_integrity

    logger.info("Validating the triples and the split.")
    table = count_integrity_violations(
        TripleSet.load(context.get_path(ReleaseFile.TRAINING)),
        TripleSet.load(context.get_path(HOLDOUT_FILE)),
        TripleSet.load(context.get_path(ReleaseFile.GRAPH)),
    )
    if failures := validate_integrity(table, context.get_path(DataDocsDirectory.TRIPLES)):
        raise KgcoverError(
            "The data failed validation, so no release is created.\n" + "\n".join(failures)
        )
    write_json(context.get_path("checked.json"), {"passed": True})


def run_encode_stage(context: StageContext) -> None:
    """Encode the entity texts. The output files are empty if the score does not use text."""
    import polars as pl

    from kgcover.models.text.entity_texts import build_texts
    from kgcover.models.text.sentence_encoder import encode_texts
    from kgcover.pipeline.texts import write_texts

    workspace = context.workspace
    settings = context.settings.score
    entity_table = pl.read_parquet(context.get_path(ReleaseFile.ENTITIES), glob=False)
    texts = build_texts(entity_table if settings.reads_text else entity_table.clear())
    write_texts(
        context.output_directory,
        encode_texts(texts, settings.encoder, workspace.root, workspace.encoded_texts_directory),
    )


def _find_reusable_release(context: StageContext) -> Release | None:
    """Return the release whose model replaces training, or None if a model must be trained."""
    cutoff = context.cutoffs.training
    store = context.workspace.releases
    if cutoff.reuse_parent:
        return store.get_by_name(cutoff.parent) if cutoff.parent else None
    if not context.reused_release:
        return None
    release = store.get_by_name(context.reused_release)
    training_checksum = compute_checksum(context.get_path(ReleaseFile.TRAINING))
    return release if release.checksums[ReleaseFile.TRAINING] == training_checksum else None


def _get_checkpoint_path(context: StageContext) -> Path:
    """Return a path keyed by the inputs of training, so that only the same training resumes."""
    inputs = [
        compute_checksum(context.get_path(ReleaseFile.TRAINING)),
        context.settings.train,
        context.cutoffs.training.parent,
        compute_code_version(),
    ]
    checkpoint_directory = context.workspace.scratch_directory / "checkpoints"
    return checkpoint_directory / f"{compute_fingerprint(inputs)}.safetensors"


def run_train_stage(context: StageContext) -> None:
    """Train the embedding model, or copy it from the release whose model is reused."""
    model_path = context.get_path(ReleaseFile.MODEL)
    curve_path = context.get_path("training_curve.json")
    if reused_release := _find_reusable_release(context):
        shutil.copyfile(reused_release.get_verified_path(ReleaseFile.MODEL), model_path)
        write_json(curve_path, [])
        return
    from kgcover.models.serialization import load_model, save_model
    from kgcover.models.training import ParentModel, train_model

    settings = context.settings.train
    warm_start = None
    if parent_name := context.cutoffs.training.parent:
        parent = context.workspace.releases.get_by_name(parent_name)
        warm_start = ParentModel(
            load_model(parent.get_verified_path(ReleaseFile.MODEL)),
            TripleSet.load(parent.get_verified_path(ReleaseFile.TRAINING)),
        )
        logger.info(f"Training {settings.model} from release {parent_name}.")
    else:
        logger.info(f"Training {settings.model}.")
    training = TripleSet.load(context.get_path(ReleaseFile.TRAINING))
    checkpoint_path = _get_checkpoint_path(context)
    model, training_curve = train_model(training, settings, warm_start, checkpoint_path)
    save_model(model, model_path)
    write_json(curve_path, training_curve)
    shutil.rmtree(checkpoint_path.parent, ignore_errors=True)


def run_tune_stage(context: StageContext) -> None:
    """Fit the reranker on validation triples, and compute the score profiles for rank caps."""
    from kgcover.models.serialization import load_model
    from kgcover.pipeline.texts import TEXT_MODEL_FILE, read_texts
    from kgcover.scoring.calibration import compute_calibration_scores
    from kgcover.scoring.reranker.network import Reranker
    from kgcover.scoring.scorer import Scorer

    logger.info("Fitting the score on validation triples.")
    reranker_bundle = text_model = None
    model = load_model(context.get_path(ReleaseFile.MODEL))
    training = TripleSet.load(context.get_path(ReleaseFile.TRAINING))
    if context.settings.score.name == "graph":
        from kgcover.scoring.reranker.training import fit_reranker_bundle

        texts = read_texts(context.output_directory, "training")
        reranker_bundle, text_model = fit_reranker_bundle(
            model, training, context.settings.score.without, texts
        )
        reranker_bundle.rules.save(context.get_path(ReleaseFile.RULES))
        reranker_bundle.save_weights(context.get_path(ReleaseFile.RERANKER))
    else:
        for name in (ReleaseFile.RULES, ReleaseFile.RERANKER):
            Reranker.make_identity(0).save(context.get_path(name))
    if text_model:
        text_model.save(context.get_path(TEXT_MODEL_FILE))
    else:
        save_tensors({}, context.get_path(TEXT_MODEL_FILE))
    scorer = Scorer(model, training, reranker_bundle)
    queries = training.make_queries(Role.VALIDATION)
    queries = queries[scorer.classify_answerability(queries) == 0]
    max_queries = min(MAX_PROFILED_QUERIES, MAX_PROFILED_SCORES // training.entity_count)
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:max_queries]]
    (validation_scores,) = compute_calibration_scores(
        scorer, queries, [context.settings.score], cluster=context.settings.compute.cluster
    )
    validation_scores.save(context.get_path("tuning.safetensors"))


def run_index_stage(context: StageContext) -> None:
    """Build the text index of all entities. The output has no tensors if there is no text model."""
    from kgcover.pipeline.texts import build_text_index

    if entity_text_index := build_text_index(context.output_directory, "graph"):
        entity_text_index.save(context.get_path(ReleaseFile.TEXT))
    else:
        save_tensors({}, context.get_path(ReleaseFile.TEXT))


def _open_score_cache(context: StageContext, held_out: TripleSet, reads_text: bool) -> ScoreCache:
    """Open the score cache, keyed by the scorer's files, score settings and code version."""
    from kgcover.pipeline.texts import TEXT_MODEL_FILE, read_texts
    from kgcover.scoring.score_cache import ScoreCache

    checksums = [
        compute_checksum(context.get_path(name))
        for name in (*SCORE_FILES, ReleaseFile.TRAINING, TEXT_MODEL_FILE)
    ]
    # A text also affects the vectors of its entity's neighbors, but only among the entities known
    # at training. So the training texts are part of the key, and the rest are hashed per entity.
    checksums.append(compute_checksum(context.get_path("training_texts.parquet")))
    text_hashes = None
    if reads_text:
        text_hashes = read_texts(context.output_directory, "holdout").hash_rows().to_numpy()
    cache_key = compute_fingerprint([checksums, context.settings.score, compute_code_version()])
    return ScoreCache(context.workspace.score_cache, cache_key, text_hashes, held_out)


def run_score_stage(context: StageContext) -> None:
    """Compute the nonconformity scores of the calibration and test triples."""
    from kgcover.pipeline.texts import build_text_index
    from kgcover.registry.loading import ChangePoints, load_scorer
    from kgcover.scoring.cold_start import compute_cold_start_scores

    logger.info("Scoring calibration and test triples.")
    entity_text_index = build_text_index(context.output_directory, "holdout")
    scorer = load_scorer(
        context.get_path,
        context.settings.score,
        TripleSet.load(context.get_path(HOLDOUT_FILE)),
        HOLDOUT_TYPES_FILE,
        entity_text_index,
    )
    holdout = scorer.triple_set
    held_out = holdout.filter_rows(np.isin(holdout.role, (Role.CALIBRATION, Role.TEST)))
    queries = Queries.from_triples(held_out.triples, held_out.visible_until)
    is_test = np.tile(held_out.role == Role.TEST, 2)
    is_answerable = scorer.classify_answerability(queries) == 0
    if not (is_answerable & ~is_test).any():
        raise InputError(
            "No calibration triple is answerable: each has an entity that is unknown to the "
            "model or of an excluded type. Add more triples, or set score.name to graph."
        )
    score_cache = _open_score_cache(context, held_out, scorer.uses_text)
    compute_scores = partial(
        score_cache.compute_calibration_scores,
        settings=context.settings.score,
        cluster=context.settings.compute.cluster,
    )
    calibration, test = compute_scores(scorer, queries[is_answerable], is_test[is_answerable])
    cold_start_scores = compute_cold_start_scores(
        scorer,
        queries[is_answerable & ~is_test],
        calibration.scores,
        lambda masked_scorer, cold_start_queries: compute_scores(
            masked_scorer, cold_start_queries, np.zeros(len(cold_start_queries), bool)
        )[0],
    )
    calibration.save(
        context.get_path(ReleaseFile.CALIBRATION),
        cold_start_scores,
        ChangePoints(holdout.change_points),
    )
    test.save(context.get_path("test.safetensors"))
    unanswerable_counts = UnanswerableCounts(
        unanswerable_calibration_queries=int((~is_answerable & ~is_test).sum()),
        unanswerable_test_queries=int((~is_answerable & is_test).sum()),
    )
    write_json(context.get_path(ReleaseFile.UNANSWERABLE_COUNTS), unanswerable_counts)
    score_cache.save()


def validate_target_predicates(settings: Settings, predicate_labels: list[str]) -> None:
    """Raise InputError if calibrate.targets has a key that is not in `predicate_labels`."""
    for label in settings.calibrate.targets:
        if label not in predicate_labels:
            suggestion = format_suggestion(label, predicate_labels)
            raise InputError(
                f"calibrate.targets: the model has no predicate {label!r}.{suggestion}"
            )


def run_calibrate_stage(context: StageContext) -> None:
    """Compute the conformal thresholds, the coverage guarantees and the test metrics."""
    from kgcover.conformal.calibration_scores import CalibrationScores
    from kgcover.conformal.calibrator import ConformalCalibrator
    from kgcover.models.serialization import load_model
    from kgcover.pipeline.guarantees import compute_guarantees
    from kgcover.registry.loading import load_calibration

    logger.info("Calibrating.")
    predicate_labels = read_json(context.get_path("trained_predicates.json"))
    validate_target_predicates(context.settings, predicate_labels)
    validation = CalibrationScores.load(context.get_path("tuning.safetensors"))
    test = CalibrationScores.load(context.get_path("test.safetensors"))
    calibration, cold_start_scores, change_points = load_calibration(
        context.get_path(ReleaseFile.CALIBRATION)
    )
    target_coverages = np.array(
        [context.settings.calibrate.get_target_coverage(label) for label in predicate_labels]
    )
    predicate_vectors = load_model(context.get_path(ReleaseFile.MODEL)).get_predicate_vectors()
    calibrator = ConformalCalibrator(
        context.settings.calibrate,
        predicate_vectors,
        target_coverages,
        validation,
        change_points.change_points,
    )
    thresholds = cold_start_scores.extend_thresholds(calibrator.calibrate(calibration), calibrator)
    thresholds = thresholds.copy_with_tolerance(context.settings.score)
    thresholds.save(context.get_path(ReleaseFile.THRESHOLDS))
    guarantees, metrics = compute_guarantees(
        calibrator, thresholds, predicate_labels, calibration, test
    )
    write_json(
        context.get_path("groups.json"), [row.model_dump(exclude_unset=True) for row in guarantees]
    )
    write_json(context.get_path(ReleaseFile.METRICS), metrics.model_dump(exclude_none=True))


def run_exchangeability_stage(context: StageContext) -> None:
    """Test each directed relation for exchangeability, and record the result in its guarantee."""
    import polars as pl

    from kgcover.conformal.calibration_scores import CalibrationScores
    from kgcover.registry.loading import load_calibration
    from kgcover.validation.exchangeability import build_score_table, compute_split_diagnostics
    from kgcover.validation.suites import validate_exchangeability

    logger.info("Testing that calibration and test triples are exchangeable.")
    guarantees = read_json(context.get_path("groups.json"))
    calibration, _, _ = load_calibration(context.get_path(ReleaseFile.CALIBRATION))
    test = CalibrationScores.load(context.get_path("test.safetensors"))
    predicate_names = pl.read_parquet(context.get_path(ReleaseFile.PREDICATES), glob=False)["name"]
    table = pl.DataFrame(guarantees, {"predicate": str, "direction": str, "target": float})
    titles = [
        format_name_and_label(row["predicate"], predicate_names[relation_id // 2])
        for relation_id, row in enumerate(guarantees)
    ]
    table = table.with_columns(predicate=pl.Series(titles), id=pl.int_range(pl.len()) // 2)
    diagnostics = compute_split_diagnostics(TripleSet.load(context.get_path(HOLDOUT_FILE)))
    table = table.join(diagnostics, on="id", how="left", maintain_order="left").drop("id")
    tested_count, failed_relation_ids = validate_exchangeability(
        build_score_table(calibration, test, table),
        context.settings.check.significance,
        context.get_path(DataDocsDirectory.EXCHANGEABILITY),
    )
    for relation_id, row in enumerate(guarantees):
        row["name"] = predicate_names[relation_id // 2] or None
        row["exchangeable"] = relation_id not in failed_relation_ids
    write_json(context.get_path(ReleaseFile.GUARANTEES), guarantees)
    write_json(
        context.get_path("exchangeability.json"),
        {"tested": tested_count, "failed": len(failed_relation_ids)},
    )


STAGES = {
    "split": run_split_stage,
    "check": run_check_stage,
    "encode": run_encode_stage,
    "train": run_train_stage,
    "tune": run_tune_stage,
    "index": run_index_stage,
    "score": run_score_stage,
    "calibrate": run_calibrate_stage,
    "exchangeability": run_exchangeability_stage,
}


def needs_torch(stage_name: str, context: StageContext) -> bool:
    """Return whether a stage uses torch, and so runs in its own process.

    A separate process isolates torch's thread pools and memory from the host.
    """
    return stage_name in ("train", "tune") or (
        stage_name == "encode" and bool(context.settings.score.encoder)
    )
