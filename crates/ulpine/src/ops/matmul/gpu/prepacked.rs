//! A right operand that was packed ahead of its products.

use super::super::product::{Extent, Matrices};
use super::layout::PackedLines;
use super::pack::{Job, Pack};
use super::request::Request;
use crate::array::RawArray;
use crate::device::{Buffer, Queue, Use};
use crate::{Determinism, Precision, Result};

/// The planes and lines of one matrix, which serve every precision.
pub(crate) struct Prepacked {
    buffer: Buffer,
    lines: PackedLines,
}

impl Prepacked {
    /// Packs the rows of `lines`, a row-major matrix, if any product with it could use the queue's tensor cores.
    pub(crate) fn new(queue: &Queue, lines: &RawArray) -> Result<Option<Prepacked>> {
        let &[n @ 1..=0x4000_0000, k] = lines.shape() else { return Ok(None) };
        let (extent, precision, determinism) = (Extent::single(1, n, k), Precision::Fp32, Determinism::Off);
        let request =
            Request { dtype: lines.dtype, extent, precision, determinism, b_is_packed: true, strided: [false; 2] };
        let Some(encoding) = request.encoding(queue.target()) else { return Ok(None) };

        let layout = PackedLines::new(0, encoding, 1, n, k);
        let buffer = Buffer::on_gpu(queue, layout.bytes() + size_of::<u64>())?;
        let to = PackedLines { address: buffer.address(), ..layout };
        let from = Matrices { address: lines.address, batch_stride: 0, row_stride: k as i64, column_stride: 1 };
        // SAFETY: `lines` was just written on this queue, and the buffer has room for the counter after the operand.
        unsafe { Pack::launch(queue, &[Job { from, lines: n, to }], k, to.address + to.bytes() as u64) }?;
        Ok(Some(Prepacked { buffer, lines: to }))
    }

    /// Readies it to be read by work that is about to be queued.
    pub(super) fn begin_read(&self, queue: &Queue) -> Result<PackedLines> {
        self.buffer.order(queue, Use::Read).map(|()| self.lines)
    }
}
