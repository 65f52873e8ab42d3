//! Schedules that are written by hand. The checker judges them as it judges a seed's, and each also counts the paths that it is
//! about. Most began as the shrunk schedule of a seed, which the next change to the generator would have lost.

use tower_weir::FailurePolicy;
use weir_simulator::{
    Case, Redis,
    coverage::{Coverage, Path},
    model::{Algorithm, Counter, Name, Quota, Tenant},
    network::Fault,
    schedule::{Action, Charge, Data, Request, Route, Step},
    setup::{BOUNDARY, LimitSetup, Machine, Period, Setup, Storage},
};

/// Two machines with right clocks on a durable Redis, five minutes into the long windows, with one limit.
fn setup(name: Name, quota: Quota) -> Setup {
    Setup {
        seed: 0,
        start: BOUNDARY + 300_000,
        machines: vec![Machine { skew: 0, max_latency: 0 }; 2],
        divisor: 1,
        is_sharded: false,
        has_network_faults: true,
        storage: Storage::Durable,
        period: Period::Month,
        limits: [(name, LimitSetup { quota, policy: FailurePolicy::Local, is_fair: false, max_wait: None })]
            .into(),
        notifies: false,
    }
}

fn month(limit: u64) -> Setup {
    setup(Name::Plan, Quota::new(Algorithm::Billing, limit, 0))
}

fn login(block: u64) -> Setup {
    setup(Name::Rate, Quota { block, ..Quota::new(Algorithm::SlidingWindow, 2, 60_000) })
}

const PLAN: Counter = Counter { name: Name::Plan, key: 0 };
const RATE: Counter = Counter { name: Name::Rate, key: 0 };
const HOUR: Counter = Counter { name: Name::Hour, key: 0 };
const SLOTS: Counter = Counter { name: Name::Slots, key: 0 };

fn request(machine: usize, counter: Counter, cost: u64) -> Request {
    let charges = vec![Charge { counter, cost, tenant: None }];
    Request {
        machine,
        charges,
        route: Route::Limiter,
        patience: None,
        duration: 0,
        extension: None,
        true_cost: None,
    }
}

fn check(machine: usize, counter: Counter, cost: u64) -> Action {
    Action::Request(request(machine, counter, cost))
}

/// A request on the first machine that is settled when its work ends.
fn reserve(counter: Counter, cost: u64, duration: u64, true_cost: u64) -> Action {
    Action::Request(Request { duration, true_cost: Some(true_cost), ..request(0, counter, cost) })
}

/// A fault of the first machine's link.
fn fault(fault: Fault, time: u64) -> Action {
    Action::Fault { machine: Some(0), fault, time }
}

#[track_caller]
fn run(setup: Setup, steps: impl IntoIterator<Item = (u64, Action)>) -> Coverage {
    let steps = steps.into_iter().map(|(at, action)| Step { at, action }).collect();
    let report = Case { setup, steps }.run(&mut Redis::start(), true);
    assert!(report.violation.is_none(), "{}\n{}", report.trace.join("\n"), report.violation.unwrap());
    report.coverage
}

#[test]
fn a_caller_that_hangs_up_before_its_answer_is_not_billed() {
    let mut setup = month(100);
    setup.machines[0].max_latency = 15;
    setup.limits.extend(login(0).limits);
    setup.has_network_faults = false;
    let alone = Request { patience: Some(1), ..request(0, PLAN, 3) };
    let mut with_a_rate = alone.clone();
    with_a_rate.charges.extend(request(0, RATE, 1).charges);

    let reached = run(
        setup,
        [(0, check(0, PLAN, 1)), (1000, Action::Request(alone)), (2000, Action::Request(with_a_rate))],
    );
    assert_eq!(reached.count(Path::Cancel), 2);
}

#[test]
fn a_refund_does_not_overtake_the_usage_that_it_refunds() {
    let record = Action::Record { machine: 0, counter: PLAN, units: 5, age: Some(0), refund: Some(4) };
    let reached = run(month(100), [(0, Action::FillRedis { time: 500 }), (100, record.clone())]);
    assert!(reached.count(Path::Refund) == 1 && reached.count(Path::FullRedis) > 0);

    // Here the record expires in the queue, and Redis is back for the refund.
    let reached = run(month(100), [(0, fault(Fault::Partition, 400)), (100, record)]);
    assert_eq!(reached.count(Path::Refund), 1);
}

#[test]
fn a_refund_follows_usage_that_a_fast_clock_has_dated_in_the_next_window() {
    let mut setup = Setup { start: BOUNDARY - 2500, ..month(100) };
    setup.machines[0].skew = 3000;
    let reached = run(setup, [(0, fault(Fault::Refuse, 500)), (100, reserve(PLAN, 3, 5000, 1))]);
    assert_eq!([reached.count(Path::AdmitsLocally), reached.count(Path::SettleBelow)], [1, 1]);
}

#[test]
fn a_fast_clock_does_not_hold_the_last_hour_against_a_client_for_the_next() {
    let quota = Quota { block: 1000, ..Quota::new(Algorithm::FixedWindow, 5, 3_600_000) };
    let mut setup = Setup { start: BOUNDARY - 2000, ..setup(Name::Hour, quota) };
    setup.machines[0].skew = 3000;
    let steps = [
        (0, check(0, HOUR, 5)),
        (100, check(0, HOUR, 1)),
        (200, fault(Fault::Refuse, 5000)),
        (4000, check(0, HOUR, 1)),
    ];
    assert_eq!(run(setup, steps).count(Path::AdmitsLocally), 1);
}

#[test]
fn a_settlement_that_waits_for_a_connection_at_exit_is_logged() {
    let steps = [
        (0, reserve(PLAN, 3, 2000, 1)),
        (1000, fault(Fault::Refuse, 100)),
        (1050, fault(Fault::Partition, 3000)),
        (1100, Action::Stop { machine: 0, patience: Some(300) }),
    ];
    assert_eq!(run(month(100), steps).count(Path::UsageLogged), 1);
}

#[test]
fn settlements_from_a_stall_of_redis_are_sent_once_afterwards() {
    let reservations = (0..10).map(|_| (0, reserve(PLAN, 5, 3000, 9)));
    // These requests open the breaker, so no settlement is sent into the stall.
    let mut setup = month(100);
    setup.limits.extend(login(0).limits);
    let stall = [(1000, fault(Fault::Freeze, 4000)), (1100, check(0, RATE, 1))];
    let reached = run(setup, reservations.chain(stall));
    assert_eq!([reached.count(Path::SettleAbove), reached.count(Path::CatchUp)], [10, 1]);
}

#[test]
fn a_flushed_script_fails_no_request() {
    let steps =
        (0..10).flat_map(|round| [(100 * round, Action::FlushScripts), (100 * round, check(0, PLAN, 1))]);
    let reached = run(month(100), steps);
    assert_eq!([reached.count(Path::NoScript), reached.count(Path::AdmitsLocally)], [10, 0]);
}

#[test]
fn a_charge_that_the_batch_has_left_no_credits_for_starts_no_block() {
    let quota = Quota { credits: 28, block: 1000, ..Quota::new(Algorithm::Billing, 38, 0) };
    let reached = run(setup(Name::Plan, quota), [(0, check(0, PLAN, 63)), (0, check(0, PLAN, 63))]);
    assert_eq!(reached.count(Path::BillingPeriodDenies), 1);
}

#[test]
fn one_block_after_another_in_memory_is_no_eviction() {
    let burst = (0..3).map(|_| (100, check(0, RATE, 1)));
    let steps = [(0, fault(Fault::Refuse, 3000))].into_iter().chain(burst).chain([(1200, check(0, RATE, 1))]);
    assert_eq!(run(login(1000), steps).count(Path::BlockStartsInOutage), 2);
}

#[test]
fn a_block_that_began_in_an_outage_reaches_redis_and_a_reset_lifts_it_for_good() {
    let burst = (0..3).map(|_| (100, check(0, RATE, 1)));
    let afterwards = [
        (2000, check(1, RATE, 1)),
        (3000, Action::Reset { by: None, counter: RATE }),
        // The first instance finds that out with no request for the key.
        (5000, fault(Fault::Refuse, 500)),
        (5100, check(0, RATE, 1)),
    ];
    let reached =
        run(login(60_000), [(0, fault(Fault::Refuse, 500))].into_iter().chain(burst).chain(afterwards));
    assert_eq!([reached.count(Path::BlockDenies), reached.count(Path::AdmitsLocally)], [2, 3]);
}

#[test]
fn a_block_holds_whenever_redis_loses_it() {
    // Among these moments are the block's last second, and the time between the check of the block and the charge.
    for evicted_at in (3000..3060).step_by(4) {
        let mut setup = Setup { storage: Storage::Evicting, ..login(0) };
        setup.machines[0].max_latency = 15;
        let steps = [
            (0, Action::Block { by: Some(0), counter: RATE, time: 3800 }),
            (3000, check(0, RATE, 1)),
            (evicted_at, Action::Evict { choice: 0 }),
        ];
        assert_eq!(run(setup, steps).count(Path::BlockDenies), 1);
    }
}

#[test]
fn a_shorter_block_does_not_replace_one_that_redis_has_lost() {
    let steps = [
        (0, Action::Block { by: Some(0), counter: RATE, time: 9000 }),
        (2010, Action::RestartRedis { data: Data::Nothing, down_for: 50 }),
        (2100, Action::Block { by: None, counter: RATE, time: 1000 }),
        (6000, check(1, RATE, 1)),
    ];
    let reached = run(Setup { storage: Storage::Replaceable, ..login(0) }, steps);
    assert_eq!([reached.count(Path::BlockRestored), reached.count(Path::BlockDenies)], [1, 1]);
}

#[test]
fn slots_outlast_an_outage_that_is_longer_than_their_timeout() {
    for outage in [Fault::Refuse, Fault::Freeze] {
        let steps = [
            (1000, Action::Request(Request { duration: 20_000, ..request(0, SLOTS, 2) })),
            (1500, Action::Fault { machine: None, fault: outage, time: 4500 }),
            (3000, check(0, SLOTS, 1)),
            // The holder never comes back, and the other instance has never asked for slots.
            (5900, Action::Kill { machine: 0 }),
            (6300, check(1, SLOTS, 1)),
            (9500, check(1, SLOTS, 1)),
        ];
        let reached = run(setup(Name::Slots, Quota::new(Algorithm::Slots, 2, 3000)), steps);
        assert_eq!([reached.count(Path::RefusesLocally), reached.count(Path::Denied)], [1, 2], "{outage:?}");
        assert_eq!(reached.count(Path::Admitted), 2, "{outage:?}");
    }
}

#[test]
fn a_block_that_is_only_a_little_shorter_does_not_replace_a_lost_one() {
    let steps = [
        (0, Action::Block { by: Some(0), counter: RATE, time: 7000 }),
        (2500, Action::RestartRedis { data: Data::Nothing, down_for: 100 }),
        (2610, Action::Block { by: None, counter: RATE, time: 3900 }),
        (6800, check(0, RATE, 1)),
    ];
    assert_eq!(run(Setup { storage: Storage::Replaceable, ..login(0) }, steps).count(Path::BlockDenies), 1);
}

#[test]
fn a_block_that_ends_by_itself_does_not_clear_the_count_of_an_outage() {
    // At some of these moments the block has ended in Redis, and not yet in the instance.
    for asked_at in (2100..2260).step_by(4) {
        let mut setup = login(2000);
        setup.machines[0].max_latency = 15;
        let burst = (0..3).map(|_| (100, check(0, RATE, 1)));
        let afterwards = [
            (500, Action::Record { machine: 1, counter: RATE, units: 2, age: None, refund: None }),
            (asked_at, check(0, RATE, 1)),
            (5000, fault(Fault::Refuse, 500)),
            (5100, check(0, RATE, 1)),
        ];
        let reached = run(setup, [(0, fault(Fault::Refuse, 400))].into_iter().chain(burst).chain(afterwards));
        assert_eq!(reached.count(Path::AdmitsLocally), 2);
    }
}

#[test]
fn a_late_settlement_from_one_outage_does_not_count_in_the_next() {
    let steps = [
        (0, fault(Fault::Refuse, 500)),
        (100, reserve(RATE, 1, 5000, 4)),
        (5200, check(0, RATE, 1)),
        (5300, fault(Fault::Refuse, 500)),
        (5400, check(0, RATE, 3)),
    ];
    let quota = Quota::new(Algorithm::SlidingWindow, 4, 1500);
    assert_eq!(run(setup(Name::Rate, quota), steps).count(Path::AdmitsLocally), 2);
}

#[test]
fn a_connection_is_checked_again_if_the_caller_that_it_was_checked_for_has_gone() {
    let mut setup = month(100);
    setup.limits.extend(login(0).limits);
    let steps = [
        (0, check(0, PLAN, 1)),
        (1000, Action::Request(Request { patience: Some(0), ..request(0, RATE, 1) })),
        (1002, Action::RestartRedis { data: Data::All, down_for: 500 }),
        (1004, check(0, PLAN, 1)),
    ];
    assert_eq!(run(setup, steps).count(Path::CatchUp), 1);
}

#[test]
fn refunds_keep_their_order_when_redis_asks_for_them_again() {
    let quota = Quota { credits: 35, ..Quota::new(Algorithm::Billing, 14, 0) };
    let mut setup = Setup { is_sharded: true, period: Period::Between, ..setup(Name::Plan, quota) };
    setup.machines[0].max_latency = 3;
    let extended = Request { extension: Some(4), true_cost: Some(0), duration: 200, ..request(0, PLAN, 3) };
    let steps =
        [(0, check(0, PLAN, 9)), (1000, Action::Request(extended)), (1180, fault(Fault::TryAgain, 60))];
    assert_eq!(run(setup, steps).count(Path::RefundsCredits), 1);
}

#[test]
fn two_checks_at_once_report_each_lost_marker_once() {
    for asked_at in (2010..2600).step_by(20) {
        let mut setup = Setup { is_sharded: true, storage: Storage::Snapshots, ..login(0) };
        setup.machines[0].max_latency = 15;
        let restart = [
            (0, Action::Block { by: Some(0), counter: RATE, time: 9000 }),
            (2000, Action::RestartRedis { data: Data::Nothing, down_for: 1 }),
        ];
        let requests = (0..4).map(|_| (asked_at, check(0, RATE, 1)));
        assert!(run(setup, restart.into_iter().chain(requests)).count(Path::LossReported) > 0);
    }
}

#[test]
fn an_override_ends_by_the_clock_of_redis_on_a_machine_that_is_15_minutes_off() {
    for skew in [-900_000, 900_000] {
        let mut setup = login(0);
        setup.machines[0].skew = skew;
        let steps = [
            (0, Action::Override { counter: RATE, factor: Some(3), time: Some(4000) }),
            (3000, check(0, RATE, 1)),
            (5000, check(0, RATE, 1)),
        ];
        let coverage = run(setup, steps);
        assert_eq!([coverage.count(Path::UnderOverride), coverage.count(Path::AfterOverride)], [1, 1]);
    }
}

#[test]
fn a_cleared_override_stays_cleared_though_an_instance_that_missed_that_puts_it_back() {
    let steps = [
        (0, check(1, PLAN, 1)),
        (2700, Action::Override { counter: PLAN, factor: None, time: None }),
        (5000, Action::Fault { machine: Some(1), fault: Fault::Refuse, time: 2800 }),
        (5100, Action::ClearOverride { counter: PLAN }),
        (6100, Action::RestartRedis { data: Data::Nothing, down_for: 1000 }),
        (9500, check(0, PLAN, 3)),
    ];
    let coverage = run(Setup { storage: Storage::Replaceable, ..month(30) }, steps);
    assert_eq!(coverage.count(Path::UnderOverride), 0);
}

#[test]
fn an_unblock_takes_effect_on_its_own_instance_before_redis_answers() {
    let unblock = Action::Unblock { by: Some(0), counter: RATE };
    let block = Action::Block { by: Some(0), counter: RATE, time: 10_000 };
    let reached = run(
        login(5000),
        [(0, block), (900, fault(Fault::Partition, 1000)), (1000, check(0, RATE, 1)), (1200, unblock)],
    );
    assert_eq!((reached.count(Path::Unblock), reached.count(Path::BlockHoldsInOutage)), (1, 0));
}

#[test]
fn a_request_whose_refusal_is_lost_and_which_is_then_served_is_billed() {
    let mut admitted_locally = 0;
    // Among these moments is the time between the script's refusal of the blocked key and the arrival of that reply.
    for restart_at in (3000..3060).step_by(3) {
        let mut setup = month(100);
        setup.limits.extend(login(0).limits);
        setup.limits.get_mut(&Name::Rate).unwrap().policy = FailurePolicy::Open;
        setup.machines[0].max_latency = 15;
        let mut both = request(0, PLAN, 3);
        both.charges.extend(request(0, RATE, 1).charges);
        let steps = [
            (0, Action::Block { by: Some(0), counter: RATE, time: 6000 }),
            (3000, Action::Request(both)),
            (restart_at, Action::RestartRedis { data: Data::All, down_for: 500 }),
        ];
        admitted_locally += run(setup, steps).count(Path::AdmitsLocally);
    }
    assert!(admitted_locally > 0);
}

#[test]
fn a_peek_does_not_end_the_denial_that_holds_in_an_outage() {
    let slow = Counter { name: Name::Slow, key: 0 };
    let steps = [
        (0, check(0, slow, 16)),
        (100, check(0, slow, 2)),
        // The first of the two units is back at 7500, and the usage in this answer holds only until then.
        (7400, Action::Peek { machine: 0, counter: slow }),
        (7600, fault(Fault::Refuse, 2000)),
        (7800, check(0, slow, 2)),
    ];
    let reached = run(setup(Name::Slow, Quota::new(Algorithm::TokenBucket, 16, 120_000)), steps);
    assert_eq!(reached.count(Path::RefusesLocally), 1);
}

#[test]
fn the_open_policy_does_not_hold_a_cost_to_a_quota_that_is_only_a_guess() {
    let mut setup = month(32);
    setup.limits.get_mut(&Name::Plan).unwrap().policy = FailurePolicy::Open;
    let through_layer = |cost, lookup_fails| {
        let route = Route::Layer { handler_fails: false, lookup_fails };
        Action::Request(Request { route, ..request(0, PLAN, cost) })
    };
    let steps = [
        (0, Action::ChangePlan { counter: PLAN, factor: 2 }),
        (100, through_layer(1, false)),
        (200, through_layer(58, true)),
    ];
    assert_eq!(run(setup, steps).count(Path::FailsOpen), 1);
}

#[test]
fn an_override_outlasts_the_loss_of_a_redis_that_was_too_full_for_a_marker() {
    let steps = [
        (100, Action::Override { counter: PLAN, factor: Some(3), time: None }),
        (200, Action::FillRedis { time: 2000 }),
        (1800, Action::RestartRedis { data: Data::Nothing, down_for: 500 }),
        (5000, check(0, PLAN, 50)),
    ];
    let reached = run(Setup { storage: Storage::Replaceable, ..month(30) }, steps);
    assert_eq!([reached.count(Path::UnderOverride), reached.count(Path::Admitted)], [1, 1]);
}

#[test]
fn a_new_block_is_not_taken_for_a_lifted_one_that_never_reached_redis() {
    let steps = [
        (3874, check(0, RATE, 2)),
        (4250, Action::FillRedis { time: 1580 }),
        (5454, Action::Block { by: Some(0), counter: RATE, time: 3443 }),
        (5869, Action::Unblock { by: None, counter: RATE }),
        // The block that this request starts ends within 20 ms of the lifted one.
        (6472, check(0, RATE, 1)),
        (7500, check(1, RATE, 1)),
    ];
    assert_eq!(run(login(2443), steps).count(Path::BlockDenies), 2);
}

#[test]
fn a_block_that_begins_just_after_a_reset_is_put_back_when_redis_loses_it() {
    let steps = [
        (0, check(0, RATE, 2)),
        (600, check(0, RATE, 1)),
        (700, Action::Reset { by: None, counter: RATE }),
        (750, check(0, RATE, 2)),
        (760, check(0, RATE, 1)),
        (1200, Action::RestartRedis { data: Data::Nothing, down_for: 100 }),
        (4000, check(1, RATE, 1)),
    ];
    let reached = run(Setup { storage: Storage::Replaceable, ..login(5000) }, steps);
    assert_eq!([reached.count(Path::BlockRestored), reached.count(Path::BlockDenies)], [1, 3]);
}

#[test]
fn the_second_of_two_settlements_in_one_call_lifts_the_block_that_the_first_has_seen() {
    let steps = [
        (0, reserve(RATE, 1, 1000, 0)),
        (0, reserve(RATE, 1, 1000, 0)),
        (500, check(1, RATE, 2)),
        (2000, check(0, RATE, 1)),
    ];
    let reached = run(login(5000), steps);
    assert_eq!([reached.count(Path::RefundLiftsBlock), reached.count(Path::Admitted)], [1, 3]);
}

#[test]
fn a_refund_for_the_last_window_frees_no_credits_until_redis_has_had_it() {
    let quota = Quota { credits: 4, ..Quota::new(Algorithm::Billing, 4, 0) };
    let steps = [
        (0, reserve(PLAN, 2, 3000, 0)),
        (100, check(0, PLAN, 4)),
        (1500, check(0, PLAN, 1)),
        (2000, fault(Fault::Refuse, 4000)),
        (3500, check(0, PLAN, 5)),
        (3600, check(0, PLAN, 1)),
    ];
    let reached = run(Setup { start: BOUNDARY - 1000, ..setup(Name::Plan, quota) }, steps);
    assert_eq!([reached.count(Path::AdmitsLocally), reached.count(Path::RefusesLocally)], [1, 1]);
}

#[test]
fn a_tenant_gets_its_refund_after_its_pool_was_reset() {
    let pool = Counter { name: Name::Pool, key: 0 };
    let mut setup = setup(Name::Pool, Quota::new(Algorithm::TokenBucket, 28, 10_000));
    setup.limits.get_mut(&Name::Pool).unwrap().is_fair = true;
    let by_tenant = |id, cost| {
        let charges = vec![Charge { counter: pool, cost, tenant: Some(Tenant { id, weight: 1 }) }];
        Request { charges, ..request(0, pool, cost) }
    };
    let steps = [
        (0, Action::Request(Request { duration: 200, true_cost: Some(1), ..by_tenant(0, 20) })),
        (100, Action::Reset { by: None, counter: pool }),
        (300, Action::Request(by_tenant(1, 14))),
        (400, Action::Request(by_tenant(0, 1))),
    ];
    assert_eq!(run(setup, steps).count(Path::Admitted), 3);
}

#[test]
fn an_unblock_that_waits_for_redis_does_not_lift_a_later_block() {
    let steps = [
        (0, fault(Fault::Freeze, 2000)),
        (500, check(0, Counter { key: 1, ..RATE }, 1)),
        (1000, Action::Unblock { by: Some(0), counter: RATE }),
        (1100, Action::Block { by: Some(0), counter: RATE, time: 9000 }),
        (5000, check(0, RATE, 1)),
    ];
    assert_eq!(run(login(5000), steps).count(Path::BlockDenies), 1);
}

#[test]
fn a_block_outlasts_the_loss_of_a_redis_that_comes_back_full() {
    let steps = [
        (0, Action::Block { by: Some(0), counter: RATE, time: 9000 }),
        (2100, Action::RestartRedis { data: Data::Nothing, down_for: 100 }),
        (2110, Action::FillRedis { time: 1500 }),
        (6000, check(0, RATE, 1)),
    ];
    let reached = run(Setup { storage: Storage::Replaceable, ..login(0) }, steps);
    assert_eq!([reached.count(Path::BlockRestored), reached.count(Path::BlockDenies)], [1, 1]);
}

#[test]
fn a_slow_clock_keeps_the_new_hours_count_through_a_charge_in_doubt() {
    let quota = Quota::new(Algorithm::FixedWindow, 10, 3_600_000);
    let mut setup = Setup { start: BOUNDARY, ..setup(Name::Hour, quota) };
    setup.machines[0].skew = -2000;
    let steps = [
        (100, check(0, HOUR, 8)),
        (200, fault(Fault::Partition, 5000)),
        (300, reserve(HOUR, 1, 0, 0)),
        (3000, check(0, HOUR, 3)),
    ];
    assert_eq!(run(setup, steps).count(Path::RefusesLocally), 1);
}

#[test]
fn an_instance_that_could_write_no_marker_gets_a_lost_override_back_from_another() {
    let other_key = Counter { key: 1, ..PLAN };
    let steps = [
        (100, Action::Override { counter: other_key, factor: Some(2), time: None }),
        (200, Action::Snapshot),
        (300, Action::Override { counter: PLAN, factor: Some(3), time: None }),
        (2000, Action::FillRedis { time: 400 }),
        (2100, Action::Stop { machine: 0, patience: Some(0) }),
        (2200, fault(Fault::Refuse, 300)),
        (2200, Action::Fault { machine: Some(1), fault: Fault::Refuse, time: 2000 }),
        (2300, Action::RestartRedis { data: Data::Snapshot, down_for: 100 }),
        (3800, check(0, PLAN, 50)),
        (7000, check(0, PLAN, 50)),
    ];
    let reached = run(Setup { storage: Storage::Snapshots, ..month(30) }, steps);
    assert_eq!([reached.count(Path::Denied), reached.count(Path::Admitted)], [1, 1]);
}

#[test]
fn an_extension_fails_open_when_the_override_that_stood_in_for_a_failed_lookup_has_ended() {
    let mut setup = month(42);
    setup.limits.get_mut(&Name::Plan).unwrap().policy = FailurePolicy::Open;
    let through_layer = |lookup_fails| Request {
        route: Route::Layer { handler_fails: false, lookup_fails },
        ..request(0, PLAN, 2)
    };
    let steps = [
        (0, Action::Override { counter: PLAN, factor: Some(3), time: Some(3000) }),
        (2100, Action::Request(through_layer(false))),
        (2200, Action::Request(Request { duration: 4000, extension: Some(2), ..through_layer(true) })),
    ];
    let reached = run(setup, steps);
    assert_eq!([reached.count(Path::Extend), reached.count(Path::FailsOpen)], [1, 1]);
}

#[test]
fn a_request_that_another_limit_refuses_lifts_the_block_that_its_units_have_caused() {
    let plan = Quota { block: 5000, ..Quota::new(Algorithm::Billing, 6, 0) };
    let mut setup = Setup { is_sharded: true, ..setup(Name::Plan, plan) };
    let bucket = Quota::new(Algorithm::TokenBucket, 100, 6000);
    let rate = LimitSetup { quota: bucket, policy: FailurePolicy::Closed, is_fair: false, max_wait: None };
    setup.limits.insert(Name::Rate, rate);
    // The keys differ, so the plan is charged before the bucket is asked.
    let mut both = request(0, Counter { key: 1, ..RATE }, 1);
    both.charges.extend(request(0, PLAN, 3).charges);

    let mut steps = vec![(100, fault(Fault::LoseReplies, 4000))];
    steps.extend(vec![(1000, Action::Request(both)); 3]);
    steps.push((1100, check(0, PLAN, 1)));
    let reached = run(setup, steps);
    assert_eq!([reached.count(Path::BlockStartsInOutage), reached.count(Path::Admitted)], [1, 1]);
}
