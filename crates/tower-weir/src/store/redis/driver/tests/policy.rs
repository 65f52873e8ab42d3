use std::time::Duration;

use futures_util::FutureExt;

use super::bench::{Bench, Seen, TIMEOUT, admissions, broken, ms, refusals, seen};
use crate::{
    Charge, Key, Limit, Quota,
    StoreErrorKind::*,
    store::{
        Operation,
        redis::driver::{job::Reply, server::received, state::Action},
    },
};

impl Bench {
    /// A driver that is connected, and has had one call answered after `round_trip`.
    fn connected(round_trip: Duration) -> Self {
        let mut bench = Self::new();
        let _first = bench.charge();
        assert_eq!(bench.turn(), ["connect"]);
        bench.state.connected(false, bench.now);
        assert_eq!(bench.turn(), ["send"]);
        bench.run_for(round_trip);
        bench.admit();
        assert!(bench.turn().is_empty());
        bench
    }

    fn charge(&mut self) -> Reply {
        self.submit(Operation::Charge).unwrap()
    }

    fn admit(&mut self) {
        self.state.replied(Ok(admissions(&self.state.calls[0])), self.now);
    }

    fn refuse(&mut self, error: &str) {
        self.state.replied(Ok(refusals(&self.state.calls[0], error)), self.now);
    }

    /// The names of the actions that are due now.
    fn turn(&mut self) -> Vec<&'static str> {
        let name = |action| match action {
            Action::Connect => "connect",
            Action::CheckConnection => "check",
            Action::Send(commands) if commands.get_packed_pipeline().len() > 1000 => "send with script",
            Action::Send(_) => "send",
            Action::GiveBack => "give back",
            Action::Disconnect => "disconnect",
            Action::EvictIdle => "evict",
            Action::Stop => "stop",
        };
        self.actions().into_iter().map(name).collect()
    }

    /// Lets `time` pass with the process running, so that the driver wakes whenever it asks to.
    fn run_for(&mut self, time: Duration) -> Vec<&'static str> {
        let end = self.now + time;
        let mut actions = Vec::new();
        while let Some(wake_at) = self.state.wake_at().filter(|wake_at| *wake_at <= end) {
            self.now = wake_at;
            actions.extend(self.turn());
        }
        self.now = end;
        actions
    }
}

#[test]
fn a_silent_redis_fails_a_request_exactly_at_its_deadline() {
    let mut bench = Bench::connected(ms(0));
    let mut request = bench.charge();
    assert_eq!(bench.turn(), ["send"]);
    bench.run_for(TIMEOUT - ms(1));
    assert_eq!(seen(&mut request), Seen::Waiting);
    bench.run_for(ms(1));
    assert_eq!(seen(&mut request), Seen::MayHaveRun(Timeout));
}

#[test]
fn a_caller_that_looks_only_after_a_late_answer_gets_that_answer() {
    let mut bench = Bench::connected(ms(0));
    let mut request = bench.charge();
    assert_eq!(bench.turn(), ["send"]);
    bench.run_for(TIMEOUT);
    bench.admit();
    assert!(received(&mut request).now_or_never().unwrap().unwrap().admitted);
}

#[test]
fn a_caller_gets_the_late_answer_of_a_call_with_a_receipt_too() {
    let mut bench = Bench::connected(ms(0));
    let month = Charge::new(&Limit::new("month", Quota::per_month(1)), &Key::global());
    let mut request = bench.submit_part(month.into(), Operation::Charge).unwrap();
    assert_eq!(bench.turn(), ["send"]);
    bench.run_for(TIMEOUT);
    let row = [1.0, 1.0, 1000.0, 0.0, 0.0, 0.0, 0.0, 0.0].map(f64::to_le_bytes).concat();
    bench.state.replied(Ok(vec![redis::Value::BulkString(row)]), bench.now);
    assert!(received(&mut request).now_or_never().unwrap().unwrap().admitted);
}

#[test]
fn a_pause_of_any_length_leaves_the_decision_to_redis() {
    for pause in (0..1000).step_by(10).chain([60_000]) {
        for is_sent in [false, true] {
            let mut bench = Bench::connected(ms(0));
            let mut request = bench.charge();
            if is_sent {
                bench.turn();
            }
            bench.now += ms(pause);
            bench.turn();
            bench.run_for(ms(20));
            bench.admit();
            assert_eq!(seen(&mut request), Seen::Admitted, "after {pause} ms");
        }
    }
}

#[test]
fn a_second_pause_ends_a_request_as_load_and_starts_no_outage() {
    let mut bench = Bench::connected(ms(0));
    let mut requests = Vec::new();
    for _ in 0..8 {
        requests.extend((0..20).map(|_| bench.charge()));
        bench.turn();
        bench.now += ms(300);
    }
    assert_eq!(seen(&mut requests[0]), Seen::MayHaveRun(Overloaded));
    assert!(!bench.shared.breaker.is_open());
}

#[test]
fn an_outage_starts_after_three_deadlines_of_silence_however_many_calls_wait() {
    let mut bench = Bench::connected(ms(0));
    let mut requests = Vec::new();
    for _ in 0..74 {
        requests.push(bench.charge());
        bench.turn();
        bench.run_for(ms(10));
    }
    assert!(!bench.shared.breaker.is_open());
    assert_eq!(bench.run_for(ms(30)), ["disconnect", "connect"]);
    assert_eq!(seen(&mut requests[73]), Seen::NotRun(Timeout));
    assert_eq!(bench.submit(Operation::Charge).unwrap_err().kind(), Timeout);

    bench.state.connect_failed(&broken(), bench.now);
    assert!(bench.run_for(ms(249)).is_empty());
    assert_eq!(bench.run_for(ms(1)), ["connect"]);
    assert_eq!(bench.run_for(ms(1000)), ["connect"], "an attempt that hangs gets another beside it");
    bench.state.connected(false, bench.now);
    assert!(bench.submit(Operation::Charge).is_ok());
}

#[test]
fn a_broken_connection_is_one_failure_and_its_jobs_are_not_sent_again() {
    let mut bench = Bench::connected(ms(20));
    let mut requests = Vec::new();
    for _ in 0..4 {
        requests.push(bench.charge());
        assert_eq!(bench.turn(), ["send"]);
    }
    bench.state.replied(Err(broken()), bench.now);
    assert_eq!(bench.turn(), ["disconnect"]);
    assert!(requests.iter_mut().all(|request| seen(request) == Seen::MayHaveRun(Connection)));
    assert!(!bench.shared.breaker.is_open());
}

#[test]
fn a_settlement_in_flight_takes_a_late_reply() {
    let mut bench = Bench::connected(ms(0));
    let mut settlement = bench.submit(Operation::Force).unwrap();
    bench.turn();
    bench.run_for(2 * TIMEOUT);
    bench.admit();
    assert_eq!(seen(&mut settlement), Seen::Admitted);
}

#[test]
fn jobs_wait_for_others_only_while_a_call_is_in_flight_and_not_for_long() {
    for (round_trip, min_batch, max_wait) in [(0, 8, 10), (20, 2, 1)] {
        let mut bench = Bench::connected(ms(round_trip));
        let mut requests = Vec::from_iter((0..8).map(|_| bench.charge()));
        assert_eq!(bench.turn(), ["send"]);
        for _ in 1..min_batch {
            requests.push(bench.charge());
            assert!(bench.turn().is_empty());
        }
        requests.push(bench.charge());
        assert_eq!(bench.turn(), ["send"]);

        requests.push(bench.charge());
        assert!(bench.turn().is_empty() && bench.run_for(ms(max_wait - 1)).is_empty());
        assert_eq!(bench.run_for(ms(1)), ["send"]);
    }
}

#[test]
fn many_callers_go_to_a_near_redis_in_parts_and_to_a_distant_one_together() {
    for (round_trip, expected) in [(0, &[40, 40, 40][..]), (20, &[120])] {
        let mut bench = Bench::connected(ms(round_trip));
        let mut sizes = Vec::new();
        for _ in 0..2 {
            let _requests = Vec::from_iter((0..120).map(|_| bench.charge()));
            bench.turn();
            sizes = Vec::from_iter(bench.state.calls.iter().map(|call| call.jobs.len()));
            bench.run_for(ms(round_trip));
            sizes.iter().for_each(|_| bench.admit());
        }
        assert!(
            sizes.len() >= expected.len()
                && sizes.iter().all(|size| (expected[0] / 2..=expected[0]).contains(size)),
            "{sizes:?}"
        );
    }
}

#[test]
fn jobs_that_lack_the_script_go_again_together_and_in_order() {
    let mut bench = Bench::connected(ms(0));
    let mut requests = Vec::new();
    for _ in 0..2 {
        requests.push(bench.charge());
        assert_eq!(bench.turn(), ["send"]);
        bench.now += Duration::from_micros(1);
    }
    bench.refuse("NOSCRIPT No matching script");
    assert!(bench.turn().is_empty());
    bench.refuse("NOSCRIPT No matching script");
    assert_eq!(bench.turn(), ["send with script"]);
    let keys = Vec::from_iter(
        bench.state.calls[0].jobs.iter().map(|queued| queued.job.parts[0].charge.key.to_string()),
    );
    assert_eq!(keys, ["id:1", "id:2"]);
}

#[test]
fn a_demoted_primary_is_left_once_its_calls_have_their_replies() {
    let mut bench = Bench::connected(ms(0));
    let mut requests = Vec::new();
    for _ in 0..2 {
        requests.push(bench.charge());
        bench.turn();
    }
    bench.refuse("READONLY You can't write against a read only replica.");
    assert_eq!(bench.turn(), ["evict"]);
    bench.refuse("READONLY You can't write against a read only replica.");
    assert_eq!(bench.turn(), ["evict", "disconnect"]);
    assert!(requests.iter_mut().all(|request| seen(request) == Seen::NotRun(ReadOnly)));
}

#[test]
fn an_idle_connection_that_was_closed_costs_no_request() {
    let mut bench = Bench::connected(ms(0));
    bench.run_for(ms(5));
    let mut request = bench.charge();
    assert!(matches!(bench.state.next_action(bench.now), Some(Action::CheckConnection)));
    bench.state.found_closed();
    assert_eq!(bench.turn(), ["disconnect", "connect"]);
    bench.state.connected(false, bench.now);
    assert_eq!(bench.turn(), ["send"]);
    bench.admit();
    assert_eq!(seen(&mut request), Seen::Admitted);
}

#[test]
fn a_borrowed_connection_goes_back_after_the_jobs_that_waited_for_it() {
    let mut bench = Bench::new();
    let _first = bench.charge();
    bench.turn();
    bench.state.connected(true, bench.now);
    assert_eq!(bench.turn(), ["send"]);
    let _second = bench.charge();
    assert!(bench.turn().is_empty());
    bench.admit();
    assert_eq!(bench.turn(), ["give back", "connect"]);
}

#[test]
fn waiting_for_an_exhausted_pool_is_load() {
    let mut bench = Bench::new();
    let mut request = bench.charge();
    assert_eq!(bench.turn(), ["connect"]);
    bench.state.pool_is_exhausted();
    assert!(bench.run_for(ms(5000)).is_empty());
    assert_eq!(seen(&mut request), Seen::NotRun(Overloaded));
    assert!(!bench.shared.breaker.is_open());
}
