use super::allowed::Allowed;

/// Holds slots for [requests in flight](crate::Quota::concurrent), until it and its clones are dropped.
///
/// ```
/// # use tower_weir::{Key, Limit, Limiter, Quota};
/// # #[tokio::main] async fn main() -> Result<(), tower_weir::Denied> {
/// # let limiter = Limiter::in_memory();
/// let (exports, key) = (Limit::new("exports", Quota::concurrent(1)), Key::id("acme"));
///
/// let permit = limiter.acquire(&exports, &key).await?;
/// assert!(limiter.acquire(&exports, &key).await.is_err());
/// drop(permit);
/// assert!(limiter.acquire(&exports, &key).await.is_ok());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "the slot is free again as soon as the permit is dropped"]
pub struct Permit(Allowed);

impl Permit {
    /// The admission.
    pub fn allowed(&self) -> &Allowed {
        &self.0
    }
}

impl Allowed {
    /// Takes the request's slots along, into a WebSocket or a task that outlives the response.
    pub fn permit(&self) -> Permit {
        Permit(self.clone())
    }
}
