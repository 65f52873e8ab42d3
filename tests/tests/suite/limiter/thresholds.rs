//! `notify_at` and `on_threshold`.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tower_weir::{Charge, Limit, Limiter, LimiterBuilder, Quota, Threshold};
use weir_tests::{Cluster, Fault, Logs, Redis, Relay, ms, patient, until};

use super::{DAY, burst, charge, clock, key};
use crate::outages::{has_caught_up, knows_of_outage};

fn plan(rate: &str) -> Limit {
    Limit::new("tokens", rate.parse().unwrap()).notify_at([100, 80])
}

#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<Threshold>>>);

impl Inbox {
    fn builder(&self) -> LimiterBuilder {
        let inbox = self.clone();
        patient().on_threshold(move |event| {
            inbox.0.lock().push(event);
            async {}
        })
    }

    /// The percentages that have come since the last call, once these `limiters` have nothing left to do.
    async fn take(&self, limiters: &[Limiter]) -> Vec<u32> {
        until("all is announced", async || limiters.iter().all(|limiter| limiter.health().owed() == 0)).await;
        let mut percents = Vec::from_iter(self.0.lock().drain(..).map(|event| event.percent()));
        percents.sort_unstable();
        percents
    }
}

#[tokio::test]
async fn estimates_that_rise_and_fall_send_each_mail_once_in_each_window() {
    let (redis, cluster, clock, inbox) = (Redis::start(), Cluster::start(false), clock(), Inbox::default());
    let builder = || inbox.builder().clock(clock.clone());
    let fleets = [
        vec![builder().in_memory()],
        vec![builder().redis(redis.url()).unwrap(), builder().redis(redis.url()).unwrap()],
        vec![builder().redis(cluster.config()).unwrap(), builder().redis(cluster.config()).unwrap()],
    ];
    let limit = plan("100/day in UTC");
    for fleet in fleets.iter().flat_map(|fleet| [fleet, fleet]) {
        clock.advance(ms(DAY));
        for (turn, limiter) in (1..=17).zip(fleet.iter().cycle()) {
            limiter.reserve(&limit, &key(), 20).await.unwrap().settle(5);
            assert_eq!(inbox.take(fleet).await, &[80][..usize::from(turn == 16)], "at {}", 5 * turn);
        }
        for limiter in fleet.iter().chain(fleet) {
            limiter.reserve(&limit, &key(), 20).await.unwrap_err();
        }
        assert_eq!(inbox.take(fleet).await, [100]);
    }
}

#[tokio::test]
async fn a_check_a_record_and_an_upgrade_have_thresholds_and_a_limit_of_0_has_none() {
    let (redis, inbox) = (Redis::start(), Inbox::default());
    for limiter in [inbox.builder().in_memory(), inbox.builder().redis(redis.url()).unwrap()] {
        let fleet = [limiter.clone()];
        assert_eq!(burst(&limiter, &plan("10/month"), &key(), 10).await, 10);
        assert_eq!(inbox.take(&fleet).await, [80, 100]);
        limiter.record([Charge::new(&plan("20/month"), &key()).cost(7)]).await.unwrap();
        assert_eq!(inbox.take(&fleet).await, [80]);
        charge(&limiter, &plan("0/month overage 20"), 3).await.unwrap();
        charge(&limiter, &plan("0/month overage 20"), 3).await.unwrap_err();
        assert_eq!(inbox.take(&fleet).await, [0; 0]);
        charge(&limiter, &plan("10/366d fixed-window"), 8).await.unwrap();
        assert_eq!(inbox.take(&fleet).await, [80]);
    }
}

#[tokio::test]
async fn a_block_reaches_no_threshold() {
    let (redis, inbox, limit) = (Redis::start(), Inbox::default(), plan("10/month"));
    let limiter = inbox.builder().redis(redis.url()).unwrap();
    limiter.block(&limit, &key(), ms(DAY)).await.unwrap();
    charge(&limiter, &limit, 1).await.unwrap_err();
    assert_eq!(inbox.take(&[limiter]).await, [0; 0]);
}

#[tokio::test]
async fn usage_from_an_outage_is_judged_when_it_reaches_redis() {
    let (redis, inbox) = (Redis::start(), Inbox::default());
    let relay = Relay::start(redis.port, Fault::Down);
    let limiter = inbox.builder().timeout(ms(400)).redis(relay.url()).unwrap();
    knows_of_outage(&limiter).await;
    assert_eq!(burst(&limiter, &plan("10/month"), &key(), 9).await, 9);
    relay.set(Fault::None);
    has_caught_up(&limiter).await;
    assert_eq!(inbox.take(&[limiter]).await, [80]);
}

#[tokio::test]
async fn a_hook_that_fails_or_panics_gets_the_same_id_again() {
    let (ids, calls) = (Arc::new(Mutex::new(Vec::new())), AtomicU32::new(0));
    let seen = ids.clone();
    let hook = move |event: Threshold| {
        seen.lock().push(event.id().to_owned());
        let call = calls.fetch_add(1, SeqCst);
        assert_ne!(call, 0, "the first call panics");
        std::future::ready(if call == 1 { Err("no mail today") } else { Ok(()) })
    };
    let limiter = Limiter::builder().on_threshold(hook).in_memory();
    charge(&limiter, &plan("10/month"), 8).await.unwrap();
    until("it has been called three times", async || ids.lock().len() == 3).await;
    let ids = ids.lock();
    assert!(ids.iter().all(|id| *id == ids[0] && id.ends_with("/10/80")), "{ids:?}");
}

#[tokio::test]
async fn another_instance_announces_what_a_dead_one_had_begun() {
    let (redis, clock, inbox) = (Redis::start(), clock(), Inbox::default());
    let (begun, mut has_begun) = tokio::sync::mpsc::unbounded_channel();
    let hang = move |event| {
        begun.send(event).unwrap();
        std::future::pending::<()>()
    };
    let dying = patient().clock(clock.clone()).on_threshold(hang).redis(redis.url()).unwrap();
    charge(&dying, &plan("10/month"), 8).await.unwrap();
    let event: Threshold = has_begun.recv().await.unwrap();
    drop(dying);

    let _other = inbox.builder().clock(clock.clone()).redis(redis.url()).unwrap();
    clock.advance(ms(15_000));
    until("it is announced", async || !inbox.0.lock().is_empty()).await;
    let again = inbox.0.lock().remove(0);
    assert_eq!(
        (again.id(), again.key(), again.used(), again.window()),
        (event.id(), &key(), 8, event.window())
    );
    until("the outbox is empty", async || !redis.get::<bool>("EXISTS rl:v1:{global}:thresholds")).await;
}

#[tokio::test]
async fn a_threshold_without_a_hook_gets_a_warning() {
    let logs = Logs::capture();
    charge(&Limiter::in_memory(), &Limit::new("api", Quota::per_day(10)).notify_at([50]), 5).await.unwrap();
    assert_eq!(logs.count("call `LimiterBuilder::on_threshold`"), 1);
}
