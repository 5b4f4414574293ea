"""Format 1 stored Python names. This table is all that remains of them."""

CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "AdaptiveFactors": (
        "adaptive_factors",
        {"spread": "std", "error": "residuals", "directions": "unit_item_factors"},
    ),
    "Attributes": ("side_features", {}),
    "Blend": (
        "rating_ensemble",
        {"members": "base_models", "context": "meta_features", "experience": "shrinkage"},
    ),
    "BlendInput": ("blend_input", {"logarithm": "is_log_transformed"}),
    "BlendMixture": (
        "blend_mixture",
        {"parts": "components", "shares": "component_weights", "remarks": "messages"},
    ),
    "BlendScore": ("blend_score", {}),
    "ChoiceFactors": ("fitted_implicit_mf", {}),
    "Companions": (
        "fitted_event_knn",
        {
            "recency": "history_weights",
            "neighbour": "neighbour_indices",
            "weight": "neighbour_weights",
        },
    ),
    "Confidence": ("confidence_loss", {"typical": "reference_count"}),
    "Context": (
        "meta_features",
        {
            "now": "reference_time",
            "item_support": "item_rating_counts",
            "habits": "statistics",
            "chances_of_being_new": "cold_start_probabilities",
        },
    ),
    "CorrectedRidge": ("corrected_ridge", {"members": "base_model_count"}),
    "DriftingSlopes": (
        "time_varying_slopes",
        {"centre": "regressor_mean", "width": "bandwidth_days"},
    ),
    "Effect": (
        "effect",
        {
            "owner": "group_by",
            "subject": "covariate_side",
            "name": "covariate_name",
            "trait": "covariate",
        },
    ),
    "Effects": (
        "fitted_global_effects",
        {
            "spread": "std",
            "listed": "attribute_covariates",
            "now": "reference_time",
            "left_out": "leave_one_out_predictions",
        },
    ),
    "Entry": ("model_result", {"probe_curve": "validation_curve"}),
    "Experience": (
        "blend_shrinkage",
        {"rows": "validation_row_count", "least_log_support": "min_log_rating_count"},
    ),
    "FactoredNeighbours": (
        "fitted_factored_user_knn",
        {"heed": "query_factors", "voice": "neighbour_factors", "verdicts": "item_aggregates"},
    ),
    "Factors": ("factors", {"spread": "std"}),
    "FittedBins": ("fitted_binned", {"column": "column_index", "parts": "blenders"}),
    "FittedItemKNN": (
        "fitted_item_knn",
        {
            "settings": "config",
            "histories": "residuals",
            "support": "rating_counts",
            "visitors": "is_folded_in",
        },
    ),
    "FittedKernelRidge": ("fitted_kernel_ridge", {"remembered": "samples"}),
    "FittedNearestRows": (
        "fitted_neighbour_blender",
        {"remembered": "samples", "count": "neighbour_count"},
    ),
    "FittedNetwork": (
        "fitted_network",
        {"standardiser": "standardizer", "matrix": "weight_matrix"},
    ),
    "FittedProducts": (
        "fitted_products",
        {"standardiser": "standardizer", "slopes": "coefficients"},
    ),
    "FittedRBM": (
        "fitted_rbm",
        {
            "sharpness": "residual_precision",
            "units": "hidden_count",
            "values": "level_values",
            "implicit": "implicit_weights",
            "hidden": "hidden_means",
        },
    ),
    "FittedRidge": ("fitted_ridge", {"centre": "input_means", "slopes": "coefficients"}),
    "FittedUserKNN": (
        "fitted_user_knn",
        {
            "settings": "config",
            "histories": "residuals",
            "support": "rating_counts",
            "visitors": "is_folded_in",
        },
    ),
    "Forest": ("forest", {"starts": "tree_offsets"}),
    "Graph": ("model_graph", {}),
    "Habits": (
        "rating_statistics",
        {
            "spread": "std",
            "low": "low_threshold",
            "high": "high_threshold",
            "users": "user_features",
            "items": "item_features",
            "first_time": "first_rating_time",
        },
    ),
    "Histories": ("residual_matrix", {}),
    "Ids": ("id_map", {"labels": "external_ids"}),
    "ItemScores": ("fitted_popularity", {}),
    "ItemWeights": (
        "fitted_item_regression",
        {
            "recency": "history_weights",
            "root": "diagonal_sqrt",
            "head": "head_items",
            "place": "head_index",
        },
    ),
    "Link": ("probit_link", {"cuts": "cutpoints"}),
    "ListEntry": ("ranking_result", {"quality": "metrics"}),
    "ListSummary": ("ranking_evaluation", {}),
    "Members": ("fitted_model_graph", {}),
    "NeighbourLists": ("neighbour_lists", {"peer": "indices", "peers": "column_count"}),
    "Occurrences": ("event_log", {}),
    "Ordering": ("reranker", {}),
    "Outline": ("dataset_metadata", {"ends": "scale"}),
    "OwnCounts": ("fitted_repeats", {}),
    "Panel": (
        "candidate_scorer",
        {"item_facts": "item_features", "end": "reference_time", "spread": "std"},
    ),
    "Posterior": (
        "posterior",
        {
            "spread": "std",
            "noise": "noise_variance",
            "sittings": "session_effects",
            "item_support": "item_rating_counts",
        },
    ),
    "Prior": ("prior", {"implicit": "implicit_factors"}),
    "Quality": ("ranking_metrics", {}),
    "Ranker": (
        "ranker",
        {"panel": "scorer", "fresh": "unseen_reranker", "repeating": "repeat_reranker"},
    ),
    "Ratings": ("ratings", {}),
    "Recommender": ("recommender", {}),
    "RememberedRows": ("reference_samples", {"standardiser": "standardizer"}),
    "ResidualSums": ("fitted_item_ridge", {"sums": "item_weights"}),
    "Rows": ("csr_pattern", {"column": "indices", "width": "column_count"}),
    "Sittings": (
        "session_effects",
        {"width": "bucket_seconds", "stretch": "bucket", "effect": "bias"},
    ),
    "Slopes": ("static_slopes", {"centre": "regressor_mean"}),
    "Standardiser": ("standardizer", {"centre": "mean"}),
    "Summary": (
        "rating_evaluation",
        {
            "actual": "targets",
            "user_support": "user_rating_counts",
            "item_support": "item_rating_counts",
            "entries": "results",
        },
    ),
    "TableBlend": (
        "table_blend",
        {"sources": "input_columns", "lowest": "min_target", "highest": "max_target"},
    ),
    "Tally": ("marginal_counts", {"by_owner": "counts", "by_column": "column_counts"}),
    "TimedFactors": ("timed_factors", {"spread": "std", "user_steps": "user_hyperparameters"}),
    "Timeline": (
        "timeline",
        {
            "first": "start_time",
            "last": "end_time",
            "user_span": "user_time_range",
            "day_count": "day_rating_count",
        },
    ),
    "Trained": ("stage_result", {"answers": "predictions", "probe_curve": "validation_curve"}),
    "Trait": ("covariate", {"until": "last_day", "root": "square_root"}),
    "ValuedFactors": ("fitted_value_afm", {"spread": "std", "cuts": "bin_edges"}),
}
"""For each class name: its tag in format 2, and the new keys of the fields that were renamed."""
