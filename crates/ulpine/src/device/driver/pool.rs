//! Stream-ordered device memory. The GPU is current in every call.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use super::api::{Api, Handle, POOL_RELEASE_THRESHOLD, PoolProperties};
use crate::Result;
use crate::device::gpu::RawStream;

/// About this fraction of the card is kept free for reuse. The rest goes back to the driver when the host next waits.
const KEEPS_ONE_IN: u64 = 16;

/// A pool of our own, so that its settings do not touch the default one that other libraries use.
pub(super) struct Pool {
    api: &'static Api,
    handle: Handle,
    spare_bytes: u64,
    live_bytes: AtomicU64,
    /// The live bytes for which the release threshold was last set.
    settled_bytes: AtomicU64,
}

impl Pool {
    pub(super) fn new(api: &'static Api, device: c_int, memory_bytes: u64) -> Result<Pool> {
        let mut handle = 0;
        // SAFETY: the driver reads the properties, and writes one handle.
        unsafe { api.create_pool(&mut handle, &PoolProperties::on(device)) }?;
        let spare_bytes = memory_bytes / KEEPS_ONE_IN;
        let pool = Pool { api, handle, spare_bytes, live_bytes: 0.into(), settled_bytes: 0.into() };
        pool.set_threshold(0).map(|()| pool)
    }

    fn set_threshold(&self, live_bytes: u64) -> Result<()> {
        self.settled_bytes.store(live_bytes, Ordering::Relaxed);
        let mut bytes = live_bytes + self.spare_bytes;
        // SAFETY: the pool is live, and this attribute is a `u64`.
        unsafe { self.api.set_pool_attribute(self.handle, POOL_RELEASE_THRESHOLD, &mut bytes) }
    }

    /// The driver's threshold counts live memory too, so it has to follow that, or large arrays would leave no spare.
    fn follow(&self, live_bytes: u64) {
        if live_bytes.abs_diff(self.settled_bytes.load(Ordering::Relaxed)) > self.spare_bytes / 4
            && let Err(error) = self.set_threshold(live_bytes)
        {
            tracing::debug!(%error, "the pool's release threshold was not changed");
        }
    }

    pub(super) fn allocate(&self, bytes: usize, stream: RawStream) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pool is never destroyed, its `Queue` keeps the stream alive, and the driver writes one address.
        unsafe { self.api.allocate(&mut address, bytes, self.handle, stream) }?;
        self.follow(self.live_bytes.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64);
        Ok(address)
    }

    /// # Safety
    /// `address` and `bytes` are those of one `allocate`, and no later work uses the memory.
    pub(super) unsafe fn free(&self, address: u64, bytes: usize, stream: RawStream) -> Result<()> {
        self.follow(self.live_bytes.fetch_sub(bytes as u64, Ordering::Relaxed) - bytes as u64);
        // SAFETY: the caller's promise.
        unsafe { self.api.free(address, stream) }
    }
}
