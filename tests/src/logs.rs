use std::{cell::RefCell, io, sync::Once};

thread_local!(static LINES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// What this thread logs at INFO and above. Use it with a single-threaded runtime.
pub struct Logs(());

impl Logs {
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(Self::writer).init());
        LINES.take();
        Self(())
    }

    /// Lets a test's own subscriber write to the same place.
    pub fn writer() -> Self {
        Self(())
    }

    pub fn text(&self) -> String {
        LINES.with_borrow(|lines| String::from_utf8_lossy(lines).into_owned())
    }

    pub fn count(&self, words: &str) -> usize {
        self.text().matches(words).count()
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LINES.with_borrow_mut(|lines| lines.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
