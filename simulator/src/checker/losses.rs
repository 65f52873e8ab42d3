//! Rule 6 for lost data: the markers must show every loss that they can, and an instance reports what they show and nothing else.

use std::collections::BTreeMap;

use redis::Value;

use super::{Checker, InstanceId, Rule, commands::Command};
use crate::{coverage::Path, server::Bytes, telemetry::Uncounted};

/// An epoch and a number.
pub type Marker = (u128, u64);

/// What an instance can know of the data that Redis has lost.
#[derive(Default)]
pub(super) struct LossWatch {
    /// The markers that it has certainly seen, and those in replies that may have come too late.
    markers: BTreeMap<Bytes, Marker>,
    late_markers: BTreeMap<Bytes, Marker>,
    /// The same for the count of evicted keys.
    evicted: Option<u64>,
    late_evicted: Option<u64>,
    /// Its last command was a marker's, so an `INFO` now belongs to that check.
    pub is_checking: bool,
    /// When it last sent a check, and since when it has had a write confirmed for which it has not raised the markers.
    checked_at: u64,
    pub written_at: Option<u64>,
    /// Redis has lost data before the instance had seen any marker, and the instance has not read the overrides since.
    pub has_missed_loss: bool,
    may_report: u64,
    must_report: bool,
}

impl LossWatch {
    /// Whether it will notice that Redis evicts a key now.
    pub fn watches_evictions(&self) -> bool {
        self.evicted.is_some()
    }
}

impl Checker {
    /// Holds the script's result to the model.
    pub(super) fn marker_ran(&mut self, id: InstanceId, command: &Command, reply: &Value) -> Marker {
        let words = &command.words;
        let text: String = redis::from_redis_value_ref(reply).expect("a marker");
        let marker = text
            .split_once(':')
            .and_then(|(epoch, number)| Some((epoch.parse().ok()?, number.parse().ok()?)));
        let marker: Marker = marker.expect("an epoch and a number");
        let raise = u64::from(words[7] == b"1");
        let known = sent_marker(words);
        let is_right = match self.store.markers.insert(words[3].clone(), marker) {
            Some(stored) if Some(stored) >= known => marker == (stored.0, stored.1 + raise),
            _ => Some(marker.0) > known.map(|known| known.0),
        };
        if !is_right || known.is_some_and(|known| known.0 < marker.0) && self.last_loss == 0 {
            self.fail(
                Rule::Alarms,
                format!("instance {id} knew the marker {known:?}, and leaves {marker:?}"),
            );
        }
        let watch = &mut self.instances[id].loss_watch;
        watch.checked_at = command.sent_at;
        if raise == 1 && watch.written_at <= Some(command.sent_at) {
            watch.written_at = None;
        }
        marker
    }

    pub(super) fn marker_delivered(
        &mut self,
        id: InstanceId,
        name: &Bytes,
        marker: Marker,
        is_in_time: bool,
    ) {
        let watch = &mut self.instances[id].loss_watch;
        let shows_loss =
            |markers: &BTreeMap<Bytes, Marker>| markers.get(name).map(|known| marker.0 > known.0);
        let is_news = shows_loss(&watch.markers).or(shows_loss(&watch.late_markers)) == Some(true);
        watch.may_report += u64::from(is_news);
        watch.must_report |=
            is_in_time && watch.markers.contains_key(name) && shows_loss(&watch.late_markers) == Some(true);
        for markers in
            [Some(&mut watch.late_markers), is_in_time.then_some(&mut watch.markers)].into_iter().flatten()
        {
            markers.entry(name.clone()).and_modify(|known| *known = marker.max(*known)).or_insert(marker);
        }
    }

    pub(super) fn evictions_delivered(&mut self, id: InstanceId, evicted: u64, is_in_time: bool) {
        let watch = &mut self.instances[id].loss_watch;
        watch.may_report +=
            u64::from(watch.evicted.or(watch.late_evicted).is_some_and(|known| evicted > known));
        watch.must_report |= is_in_time && watch.evicted.is_some() && Some(evicted) > watch.late_evicted;
        watch.late_evicted = watch.late_evicted.max(Some(evicted));
        if is_in_time {
            watch.evicted = watch.evicted.max(Some(evicted));
        }
    }

    /// Reads the metric after an instance has had a reply, and nothing else has happened.
    pub fn check_loss_reports(&mut self, id: InstanceId, uncounted: &Uncounted) {
        let reports = uncounted.store_lost() - self.alarms.losses_reported;
        self.alarms.losses_reported += reports;
        let watch = &mut self.instances[id].loss_watch;
        let may_report = std::mem::take(&mut watch.may_report);
        let must_report = std::mem::take(&mut watch.must_report);
        if reports > 0 {
            self.record(id, "reports lost data", &reports);
            self.reach(Path::LossReported);
        }
        if reports > may_report {
            self.fail(Rule::Alarms, format!("instance {id} reports a loss of data that did not happen"));
        } else if reports == 0 && must_report {
            self.fail(Rule::Alarms, format!("instance {id} has not reported that Redis lost data"));
        }
    }

    /// A loss can only show if instances raise the markers after they write, and go on reading them.
    pub(super) fn check_markers(&mut self, id: InstanceId) {
        let now = self.now();
        let instance = &self.instances[id];
        let watch = &instance.loss_watch;
        if watch.written_at.is_some_and(|written_at| instance.must_know_of(written_at, now)) {
            self.fail(Rule::Alarms, format!("instance {id} has not raised the marker since it wrote"));
        } else if !watch.markers.is_empty() && instance.must_know_of(watch.checked_at, now) {
            self.fail(Rule::Alarms, format!("instance {id} has stopped checking for lost data"));
        }
    }

    pub(super) fn data_lost(&mut self, is_eviction: bool) {
        self.last_loss = self.now();
        for instance in &mut self.instances {
            let watch = &instance.loss_watch;
            // Other instances can raise a marker that is only a little too low, before this one reads it.
            let is_gone = |(name, known): (&Bytes, &Marker)| {
                self.store.markers.get(name).is_none_or(|stored| stored.0 < known.0)
            };
            let will_notice =
                if is_eviction { watch.watches_evictions() } else { watch.markers.iter().any(is_gone) };
            let has_no_marker = watch.late_markers.is_empty();
            instance.loss_watch.has_missed_loss = has_no_marker && !will_notice;
            if !will_notice {
                // It may not be able to tell a block that was lost from one that was lifted.
                instance.counters.values_mut().for_each(|knowledge| knowledge.block.must_hold_until = 0);
            }
        }
    }
}

/// The marker that a check's command says its instance last saw.
fn sent_marker(words: &[Bytes]) -> Option<Marker> {
    let [epoch, number] = [4, 5].map(|index| String::from_utf8_lossy(&words[index]));
    Some((epoch.parse().ok()?, number.parse().ok()?))
}
