//! Compressed rows with their plans, and the sum over each row that SpMV, SpMM and `index_add` all are.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::reuse::Reuse;
use super::segments::Segments;
use super::tiles::Tiles;
use super::{SEGMENT, cpu, spmm, spmv};
use crate::array::RawArray;
use crate::device::Queue;
use crate::device::library::once_found;
use crate::ops::copy::copied;
use crate::ops::indices::require_no_capture;
use crate::{DType, Device, Error, Layout, Result};

/// From this many entries on, ordering the tasks pays within one product.
const ORDERED_AT_ONCE: usize = 1 << 22;

/// Checked, compressed rows. A GPU's plans for them are made at their first use.
pub(crate) struct Rows {
    pub offsets: RawArray,
    /// Which row of the dense operand each entry stands for, unless the terms are [`Terms::Consecutive`].
    pub indices: RawArray,
    /// A bound on the length of a row.
    longest: u32,
    /// As they were cut, and in the order that they are run in once they have been used.
    cut: OnceLock<Segments>,
    segments: OnceLock<Segments>,
    tiles: OnceLock<Tiles>,
    reuse: OnceLock<Option<Reuse>>,
    /// Whether there has been a product that [`Reuse`] might have served.
    has_wanted_reuse: AtomicBool,
}

/// What each entry adds to its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Terms {
    /// Its value times the row of `x` that its index names.
    Weighted,
    /// The row of `x` that its index names.
    Picked,
    /// The row of `x` at its own position.
    Consecutive,
}

/// `out = fma(alpha, sums, beta·out)`, of checked matrices that are ready for use on `out`'s stream.
pub(crate) struct Gathered<'a> {
    pub terms: Terms,
    /// Contiguous, and present only for [`Terms::Weighted`]. Without them, an empty row's output is not touched.
    pub values: Option<&'a RawArray>,
    pub x: &'a RawArray,
    pub out: &'a RawArray,
    pub alpha: f64,
    /// `out` is not read if this is 0 in the type that is summed in.
    pub beta: f64,
}

/// A plan must outlast any graph, and some need their sizes on the host.
pub(super) fn require_planning_allowed(device: &Device) -> Result<()> {
    require_no_capture(device, "planning a sparse product", "run the product once, or call `plan`, before the capture")
}

/// `array` itself if the kernels can gather its rows where they lie, else a row-major copy on `device`'s stream.
pub(super) fn with_contiguous_rows(array: &RawArray, device: &Device) -> Result<RawArray> {
    let (shape, strides) = (array.shape(), array.layout.strides());
    let has_short_stride = u32::try_from(strides[0] * array.dtype.size() as i64).is_ok();
    if (shape[1] == 1 || strides[1] == 1) && (shape[0] == 1 || has_short_stride) {
        let strides = [if shape[0] == 1 { 0 } else { strides[0] }, 1];
        return Ok(array.rearranged(Layout::new(shape, &strides)?, 0));
    }
    copied(array, device)
}

/// The type that `dtype` is summed in.
pub(crate) fn sum_type(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

impl Rows {
    pub(crate) fn new(offsets: RawArray, indices: RawArray) -> Rows {
        let (cut, segments, tiles, reuse, has_wanted_reuse) = Default::default();
        Rows { offsets, indices, longest: u32::MAX, cut, segments, tiles, reuse, has_wanted_reuse }
    }

    /// Spares the plan the levels that no row reaches, or spares the whole plan if no row has to be cut.
    pub(super) fn no_longer_than(self, longest: u32) -> Rows {
        let segments = if longest <= SEGMENT { Segments::default().into() } else { OnceLock::new() };
        Rows { longest, segments, ..self }
    }

    /// Rows for `index_add`, which are planned at once. `group` gives their offsets, and that many `entries`.
    pub(crate) fn planned(
        device: &Device,
        entries: usize,
        group: impl FnOnce() -> Result<(RawArray, RawArray)>,
    ) -> Result<Rows> {
        // Clearing the lists first keeps that from coming between two kernels, which could then not overlap.
        let blank = device
            .queue()
            .map(|queue| Ok::<_, Error>((queue, Segments::blank(device, entries, entries)?)))
            .transpose()?;
        let (offsets, indices) = group()?;
        let rows = Rows::new(offsets, indices);
        let Some((queue, blank)) = blank else { return Ok(rows) };
        Ok(Rows { segments: blank.filled(device, queue, &rows)?.into(), ..rows })
    }

    /// Waits to trim the plan of [`planned`](Self::planned) rows, which pays if they are used again.
    pub(crate) fn trimmed(mut self, device: &Device) -> Result<Rows> {
        let counted = self.segments.take().map(|segments| segments.counted(device)).transpose()?;
        Ok(Rows { segments: counted.map_or_else(OnceLock::new, OnceLock::from), ..self })
    }

    pub(crate) fn count(&self) -> usize {
        self.offsets.layout.len() - 1
    }

    pub(crate) fn entries(&self) -> usize {
        self.indices.layout.len()
    }

    fn cut(&self, device: &Device, queue: &Queue) -> Result<&Segments> {
        let plan = || {
            require_planning_allowed(device)?;
            Segments::blank(device, self.entries(), self.longest as usize)?.filled(device, queue, self)
        };
        self.segments.get().map_or_else(|| once_found(&self.cut, plan), Ok)
    }

    fn ordered(&self, device: &Device, queue: &Queue) -> Result<&Segments> {
        once_found(&self.segments, || self.cut(device, queue)?.clone().counted(device)?.ordered(device, queue, self))
    }

    /// Counting and ordering a small matrix's tasks takes longer than a product, so that is left to the second, unless
    /// it is being captured.
    pub(super) fn segments(&self, device: &Device, queue: &Queue) -> Result<&Segments> {
        let is_due = self.segments.get().is_none()
            && (self.cut.get().is_some() || self.entries() >= ORDERED_AT_ONCE)
            && !queue.is_capturing()?;
        if is_due { self.ordered(device, queue) } else { self.cut(device, queue) }
    }

    pub(super) fn tiles(&self, device: &Device, queue: &Queue) -> Result<&Tiles> {
        once_found(&self.tiles, || require_planning_allowed(device).and_then(|()| Tiles::plan(device, queue, self)))
    }

    fn planned_reuse(&self, device: &Device, queue: &Queue) -> Result<Option<&Reuse>> {
        let segments = self.ordered(device, queue)?;
        let plan = || require_planning_allowed(device).and_then(|()| Reuse::plan(device, queue, self, segments));
        once_found(&self.reuse, plan).map(Option::as_ref)
    }

    /// It costs more than it saves in one product, so it is planned by the second, unless that is being captured.
    pub(super) fn reuse(&self, queue: &Queue, job: &Gathered) -> Result<Option<&Reuse>> {
        let is_due = Reuse::may_serve(job)
            && (self.reuse.get().is_some()
                || self.has_wanted_reuse.swap(true, Ordering::Relaxed) && !queue.is_capturing()?);
        if is_due { self.planned_reuse(&job.out.device, queue) } else { Ok(None) }
    }

    /// Makes every plan.
    pub(super) fn plan(&self, device: &Device, queue: &Queue) -> Result<()> {
        self.planned_reuse(device, queue).and_then(|_| self.tiles(device, queue)).map(drop)
    }

    /// The memory of the plans made so far.
    pub(super) fn plan_bytes(&self) -> usize {
        self.segments.get().or(self.cut.get()).map_or(0, |segments| segments.bytes)
            + self.tiles.get().map_or(0, Tiles::bytes)
            + self.reuse.get().and_then(Option::as_ref).map_or(0, Reuse::bytes)
    }

    /// Sums each row in the module's order or, with `by_tiles`, by the GPU's kernel for one column.
    pub(crate) fn sum(&self, job: Gathered, by_tiles: bool) -> Result<()> {
        if job.out.layout.is_empty() {
            return Ok(());
        }
        let device = &job.out.device;
        let x = with_contiguous_rows(job.x, device)?;
        let job = Gathered { x: &x, ..job };
        match device.queue() {
            None => cpu::sum_rows(self, &job),
            Some(queue) if by_tiles => spmv::run(queue, self, self.tiles(device, queue)?, &job),
            Some(queue) => spmm::run(queue, self, self.segments(device, queue)?, &job),
        }
    }
}
