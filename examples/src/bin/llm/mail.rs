//! The mails that tell a customer that their tokens are running out.

use tower_weir::Threshold;

/// Stands in for a call to your mail service. Return its error, and Weir tries again. Give it the event's id as an idempotency
/// key, because an event is announced again if an instance dies at the wrong moment.
pub(crate) async fn send(event: Threshold) {
    let (percent, key) = (event.percent(), event.key());
    tracing::warn!(
        idempotency_key = event.id(),
        "mail to {key}: {percent}% of this period's tokens are used"
    );
}
