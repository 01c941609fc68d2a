//! Memory on the host.
//!
//! The system clears each page of a new large block at its first touch, which takes as long as most operations on it.
//! So the last few large blocks that were freed are kept for reuse, as pages that the system may take back at any time.

use std::alloc::{self, Layout};
use std::sync::Mutex;

use crate::simd::LINE_BYTES;
use crate::{Error, Result};

/// Host arrays of this many bytes or more may reuse freed memory. The C library does that for smaller ones.
pub const REUSED_BYTES: usize = 32 << 20;
/// The most that is kept.
const KEPT_BYTES: usize = 512 << 20;
const HUGE_PAGE: usize = 2 << 20;

/// The oldest first. Nobody waits for the lock, since a fork could leave it held for good.
static KEPT: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// An allocation, aligned to a cache line.
struct Block {
    address: usize,
    layout: Layout,
}

impl Block {
    fn new(bytes: usize) -> Option<Block> {
        let layout = Layout::from_size_align(bytes.max(1), LINE_BYTES).ok()?;
        // SAFETY: the size is not 0.
        let address = unsafe { alloc::alloc(layout) }.expose_provenance();
        (address != 0).then(|| Block { address, layout }).inspect(|_| ask_for_huge_pages(address as u64, bytes))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address with this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}

/// Uninitialised memory, aligned to a cache line.
pub(super) struct HostMemory(Option<Block>);

impl HostMemory {
    pub(super) fn new(bytes: usize) -> Result<HostMemory> {
        let kept = || if bytes >= REUSED_BYTES { take(&mut *KEPT.try_lock().ok()?, bytes) } else { None };
        let block = kept().or_else(|| Block::new(bytes)).or_else(|| {
            KEPT.try_lock().ok()?.clear();
            Block::new(bytes)
        });
        let refused = || Error::OutOfMemory(format!("cpu has no room for {bytes} more bytes"));
        block.map(|block| HostMemory(Some(block))).ok_or_else(refused)
    }

    pub(super) fn address(&self) -> u64 {
        self.0.as_ref().map_or(0, |block| block.address as u64)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(block) = self.0.take().filter(|block| (REUSED_BYTES..=KEPT_BYTES).contains(&block.layout.size()))
            // SAFETY: the block is ours, and its contents are not needed.
            && unsafe { lend_to_system(block.address as u64, block.layout.size()) }
            && let Ok(mut kept) = KEPT.try_lock()
        {
            keep(&mut kept, block);
        }
    }
}

/// The newest block that has `bytes`, and at most an eighth more.
fn take(kept: &mut Vec<Block>, bytes: usize) -> Option<Block> {
    let suits = |block: &Block| block.layout.size().checked_sub(bytes).is_some_and(|spare| spare <= bytes / 8);
    kept.iter().rposition(suits).map(|index| kept.remove(index))
}

fn keep(kept: &mut Vec<Block>, block: Block) {
    kept.push(block);
    while kept.iter().map(|block| block.layout.size()).sum::<usize>() > KEPT_BYTES {
        kept.remove(0);
    }
}

/// Asks Linux for huge pages inside a new host array, whose first touch otherwise costs more than most operations on it.
/// Ulpine does this for its own arrays. It changes no contents, and a refusal leaves small pages.
#[inline]
pub fn ask_for_huge_pages(address: u64, bytes: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes nothing that a program can read.
    unsafe {
        advise(address, bytes, libc::MADV_HUGEPAGE)
    };
    #[cfg(not(target_os = "linux"))]
    let _ = (address, bytes, HUGE_PAGE);
}

/// Lets the system take pages until they are next written, and says whether it can.
///
/// # Safety
/// The memory is the caller's, and is written before it is read again.
unsafe fn lend_to_system(_address: u64, _bytes: usize) -> bool {
    cfg_select! {
        // SAFETY: the caller's promise.
        target_os = "linux" => unsafe { advise(_address, _bytes, libc::MADV_FREE) },
        _ => false,
    }
}

/// Gives `advice` about the whole huge pages in a range, and says whether it was taken.
#[cfg(target_os = "linux")]
#[inline]
unsafe fn advise(address: u64, bytes: usize, advice: libc::c_int) -> bool {
    let before = (address as usize).wrapping_neg() % HUGE_PAGE;
    let inside = bytes.saturating_sub(before) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: the caller answers for the advice.
    inside > 0 && unsafe { libc::madvise((address as usize).wrapping_add(before) as *mut _, inside, advice) } == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_blocks_are_bounded_and_serve_only_sizes_near_their_own() {
        let (mut kept, bytes) = (Vec::new(), KEPT_BYTES / 3);
        let blocks = [(); 4].map(|()| Block::new(bytes).unwrap());
        let addresses = blocks.each_ref().map(|block| block.address);
        blocks.into_iter().for_each(|block| keep(&mut kept, block));
        assert!(take(&mut kept, bytes + 1).is_none() && take(&mut kept, bytes / 2).is_none());
        let taken = std::iter::from_fn(|| take(&mut kept, bytes - 100).map(|block| block.address));
        assert_eq!(taken.collect::<Vec<_>>(), [addresses[3], addresses[2], addresses[1]]);
    }
}
