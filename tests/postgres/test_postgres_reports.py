"""The tests of costs, tools and the catalog that touch no file run here again, with PostgreSQL as their root."""

# ruff: noqa: F401 - pytest collects what is imported
import pytest
from index.test_catalog import (
    test_a_key_with_the_same_hash_finds_nothing,
    test_lookup_keys_find_events_in_any_session_as_logs_grow_and_go,
    test_responses_with_the_same_hash_are_kept_apart,
    test_shared_responses_name_each_holder,
)
from index.test_cost_reports import (
    test_a_forks_running_total_starts_from_its_parents,
    test_a_group_that_corrections_emptied_has_no_row,
    test_a_session_with_a_voided_copy_makes_no_claim,
    test_caching_saves_on_reads_and_pays_a_premium_on_writes,
    test_inherited_responses_that_nobody_is_charged_for_are_shown_once,
    test_midnight_is_exact_in_any_zone,
    test_sums_past_64_bits_are_exact,
    test_unitemised_dollars_are_unknown_where_they_cannot_be_told,
    test_unitemised_spend_in_claude_codes_samples_is_what_was_billed_and_not_recorded,
    test_unitemised_spend_is_the_gap_at_the_last_running_total,
)
from test_tool_audit import (
    test_a_decision_may_come_before_the_call_or_after_the_result,
    test_a_fork_counts_only_what_ran_in_it,
    test_a_reused_id_means_its_latest_call_in_the_lane,
    test_calls_known_only_from_a_result_or_an_interrupt_count_once,
    test_filters,
    test_only_new_records_are_joined,
    test_outcomes_and_percentiles_by_tool,
    test_waiting_and_unanswered_agree_with_the_reader,
    test_without_an_audit_the_time_is_estimated_less_the_wait_for_a_person,
)


@pytest.fixture
def root(postgres):
    return postgres.url(lease_seconds=60)
