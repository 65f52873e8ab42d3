//! Puts the requests of several logs in order of time, in bounded memory.

use std::{
    cmp::{Ordering, Reverse},
    collections::BinaryHeap,
    sync::mpsc,
    thread,
};

use super::{
    line::{Line, Reader},
    source::Source,
};

/// A line may stand this many places from where it belongs.
pub(super) const WINDOW: usize = 32_768;
/// With long lines it is fewer places, as those that are held take no more than this.
pub(super) const WINDOW_BYTES: usize = 32 << 20;
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct Merge {
    pub(super) sources: Vec<Source>,
    pub(super) reader: Reader,
    /// The sources that have not ended, the one that is furthest behind first.
    open: BinaryHeap<Reverse<(Option<u64>, usize)>>,
    held: BinaryHeap<Held>,
    held_bytes: usize,
    count: u64,
}

/// A line, with its time and its number to keep equal times in order.
struct Held((u64, u64), Box<Line>);

impl Merge {
    pub(super) fn new(sources: Vec<Source>, reader: Reader) -> Self {
        let open = (0..sources.len()).map(|index| Reverse((None, index))).collect();
        Self { sources, reader, open, held: BinaryHeap::new(), held_bytes: 0, count: 0 }
    }

    /// Hands each line to `visit`, in order. Reading costs about as much as deciding, so it has a thread of its own.
    pub(super) fn for_each(&mut self, mut visit: impl FnMut(Line)) -> Result<(), String> {
        let (sender, batches) = mpsc::sync_channel(2);
        thread::scope(|scope| {
            scope.spawn(move || {
                loop {
                    let batch = self.next_batch();
                    let is_last = !batch.as_ref().is_ok_and(|lines| !lines.is_empty());
                    if sender.send(batch).is_err() || is_last {
                        return;
                    }
                }
            });
            for batch in batches {
                batch?.into_iter().for_each(&mut visit);
            }
            Ok(())
        })
    }

    fn next_batch(&mut self) -> Result<Vec<Line>, String> {
        let mut lines = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(line) = self.next()?
        {
            bytes += line.size();
            lines.push(line);
        }
        Ok(lines)
    }

    fn next(&mut self) -> Result<Option<Line>, String> {
        while self.held.len() <= WINDOW
            && self.held_bytes <= WINDOW_BYTES
            && let Some(Reverse((_, index))) = self.open.pop()
        {
            let before = self.sources[index].latest;
            if let Some(line) = self.sources[index].next(&mut self.reader)? {
                (self.count, self.held_bytes) = (self.count + 1, self.held_bytes + line.size());
                // One line from the future must not hold back the rest of its file.
                self.open.push(Reverse((before.min(Some(line.at)), index)));
                self.held.push(Held((line.at, self.count), Box::new(line)));
            }
        }
        Ok(self.held.pop().map(|Held(_, line)| *line).inspect(|line| self.held_bytes -= line.size()))
    }
}

/// The earliest is the greatest, and so the first to leave the heap.
impl Ord for Held {
    fn cmp(&self, other: &Self) -> Ordering {
        other.0.cmp(&self.0)
    }
}

impl PartialOrd for Held {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Held {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Held {}
