"""Conversion of RDF statements to triples and node attributes."""

import polars as pl

from kgcover.data.batches import SYNONYM_SEPARATOR, TRIPLE_COLUMNS
from kgcover.data.readers.contents import ExclusionCounts, ParsedInput, fill_node_columns

# `language` is null unless the tail is a literal. A head or tail that is a triple term is null.
STATEMENT_SCHEMA = dict.fromkeys((*TRIPLE_COLUMNS, "language"), pl.String)
RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
OWL_NAMESPACE = "http://www.w3.org/2002/07/owl#"
LABEL_PREDICATES = [
    "http://www.w3.org/2000/01/rdf-schema#label",
    "http://www.w3.org/2004/02/skos/core#prefLabel",
    "http://schema.org/name",
    "https://schema.org/name",
]
DESCRIPTION_PREDICATES = [
    "http://www.w3.org/2004/02/skos/core#definition",
    "http://purl.obolibrary.org/obo/IAO_0000115",
    "https://w3id.org/biolink/vocab/description",
    "http://schema.org/description",
    "https://schema.org/description",
    "http://purl.org/dc/terms/description",
    "http://purl.org/dc/elements/1.1/description",
    "http://www.w3.org/2000/01/rdf-schema#comment",
]
SYNONYM_PREDICATES = [
    "http://www.w3.org/2004/02/skos/core#altLabel",
    "http://www.geneontology.org/formats/oboInOwl#hasExactSynonym",
    "http://www.geneontology.org/formats/oboInOwl#hasRelatedSynonym",
    "https://w3id.org/biolink/vocab/synonym",
    "http://schema.org/alternateName",
    "https://schema.org/alternateName",
]
NEGATED_PREDICATE = "https://w3id.org/biolink/vocab/negated"
# The reification predicates of each role, in the RDF, OBAN, Biolink and OWL vocabularies.
REIFICATION_PREDICATES = {
    role: [
        f"{RDF_NAMESPACE}{part}",
        f"http://purl.org/oban/association_has_{part}",
        f"https://w3id.org/biolink/vocab/{part}",
        f"{OWL_NAMESPACE}annotated{owl_part}",
    ]
    for role, part, owl_part in [
        ("head", "subject", "Source"),
        ("predicate", "predicate", "Property"),
        ("tail", "object", "Target"),
    ]
}
RETAINED_LITERAL_PREDICATES = {
    *LABEL_PREDICATES,
    *DESCRIPTION_PREDICATES,
    *SYNONYM_PREDICATES,
    NEGATED_PREDICATE,
    *REIFICATION_PREDICATES["tail"],
}
IS_LITERAL = pl.col("language").is_not_null()


def _collect_texts(literals: pl.DataFrame, predicates: list[str]) -> pl.DataFrame:
    """Return each id's list of the `literals` that have one of `predicates`.

    A list is sorted by language ("en"; regional English or untagged; "mul"; any other), and then
    by the order of `predicates`.
    """
    language = pl.col("language").str.to_lowercase()
    language_rank = (
        pl.when(language == "en")
        .then(0)
        .when(language.str.starts_with("en-") | (language == ""))
        .then(1)
        .otherwise(2 + (language != "mul"))
    )
    predicate_rank = pl.col("predicate").cast(pl.Enum(predicates))
    selected = literals.filter(pl.col("predicate").is_in(predicates)).drop_nulls("head")
    ordered = selected.sort(language_rank, predicate_rank, "language", maintain_order=True)
    return ordered.group_by(id="head", maintain_order=True).agg(texts="tail")


def _build_nodes(literals: pl.DataFrame) -> pl.DataFrame:
    """Build nodes from `literals`. The first label is the name, and the others are synonyms."""
    texts = pl.col("texts")
    names = _collect_texts(literals, LABEL_PREDICATES).select("id", name=texts.list.first())
    descriptions = _collect_texts(literals, DESCRIPTION_PREDICATES).select(
        "id", description=texts.list.first()
    )
    all_labels = _collect_texts(literals, LABEL_PREDICATES + SYNONYM_PREDICATES).join(
        names, "id", "left", maintain_order="left"
    )
    synonyms = (
        all_labels.explode("texts")
        .filter(texts.ne_missing(pl.col("name")))
        .group_by("id", maintain_order=True)
        .agg(synonyms=texts.unique(maintain_order=True).str.join(SYNONYM_SEPARATOR))
    )
    for frame in (descriptions, synonyms):
        names = names.join(frame, "id", "full", coalesce=True, maintain_order="left_right")
    return fill_node_columns(names)


def _find_reified_statements(statements: pl.DataFrame) -> pl.DataFrame:
    """Return each reification node with the head, predicate, tail and language that it states."""

    def select_role(role: str) -> pl.DataFrame:
        rows = statements.filter(pl.col("predicate").is_in(REIFICATION_PREDICATES[role]))
        return rows.select(pl.col("tail").alias(role), "language", node="head")

    heads = select_role("head").drop("language")
    predicates = select_role("predicate").drop("language")
    pairs = heads.join(predicates, "node", maintain_order="left")
    return pairs.join(select_role("tail"), "node", maintain_order="left")


def convert_statements(statements: pl.DataFrame) -> ParsedInput:
    """Convert `statements` to triples and nodes.

    A reified statement yields the triple that it states, unless it is negated. Statements about
    reified statements are excluded and counted.
    """
    literals = statements.filter(IS_LITERAL)
    links = statements.filter(~IS_LITERAL)
    triples = links.select(TRIPLE_COLUMNS).drop_nulls()
    reified = _find_reified_statements(statements)
    statement_nodes = pl.concat(
        [reified["node"], links.filter(predicate=f"{RDF_NAMESPACE}reifies")["head"]]
    ).implode()
    reified = reified.filter(~IS_LITERAL).drop_nulls(TRIPLE_COLUMNS)
    negations = literals.filter(
        pl.col("tail").str.contains("(?i)^(true|1)$"), predicate=NEGATED_PREDICATE
    )
    asserted = reified.join(negations, left_on="node", right_on="head", how="anti")
    if len(statement_nodes[0]):
        triples = triples.filter(
            ~pl.col("head").is_in(statement_nodes), ~pl.col("tail").is_in(statement_nodes)
        )
    exclusion_counts = ExclusionCounts(
        literals=literals.height,
        negated=reified.height - asserted.height,
        about_statements=links.height - triples.height,
    )
    return ParsedInput(
        pl.concat([triples, asserted.select(TRIPLE_COLUMNS)]),
        _build_nodes(literals),
        exclusion_counts,
    )
