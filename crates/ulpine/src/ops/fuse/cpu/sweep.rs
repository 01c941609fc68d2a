//! A sweep's loops over one piece, a chunk at a time, so that what they pass each other stays in the nearest cache.

use smallvec::SmallVec;

use super::script::{Call, Sweep};
use crate::expr::cpu::Runs;
use crate::ops::copy::{Grid, copy_rectangle};
use crate::simd::{LINE_BYTES, Level, prefetch};

/// The most bytes of one value in a chunk.
pub(super) const CHUNK_BYTES: usize = 4096;
/// The same where arrays come from memory, which stays busy only if each burst of prefetches soon follows the last.
pub(super) const FAR_CHUNK_BYTES: usize = 2048;
/// Bytes in a line from which calling each loop on it costs less than putting several lines together first.
const LONG_LINE: usize = 768;

/// Where one of a sweep's inputs or outputs is.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub grid: Grid,
    pub width: usize,
    pub local: usize,
    /// How many bytes past each chunk to prefetch, or 0.
    pub ahead: isize,
    /// Whether each chunk is copied to or from the local. Otherwise loops use the grid itself, if a chunk is contiguous there.
    pub is_copied: bool,
}

/// One thread's locals.
pub(super) struct Locals {
    pub level: Level,
    pub first: *mut u8,
    pub bytes: usize,
}

impl Locals {
    fn at(&self, local: usize) -> *mut u8 {
        self.first.wrapping_add(local * self.bytes)
    }

    /// Runs a loop on `len` contiguous values of its ports, with most of its stores aligned.
    unsafe fn run_whole(&self, call: &Call, ports: &[Port], len: usize) {
        let out = &ports[ports.len() - 1];
        let head = if len >= CHUNK_BYTES { out.grid.pointer.addr().wrapping_neg() % LINE_BYTES / out.width } else { 0 };
        for (first, len) in [(0, head), (head, len - head)].into_iter().filter(|&(_, len)| len > 0) {
            let at = |port: &Port| port.grid.at(port.width, [0, first]);
            // An input's local is its number, and an unused operand's is the output's.
            let operands = call.operands.map(|local| at(&ports[local]).cast_const());
            // SAFETY: the caller vouches for the ports.
            unsafe { (call.run)(&Runs { level: self.level, out: at(out), operands, len }) };
        }
    }

    /// # Safety
    /// The ports are the sweep's inputs and then its outputs, each valid for `lines` of `len` values. An output that is
    /// not copied overlaps no other port. There are locals for the sweep, each as large as a chunk or the piece.
    pub(super) unsafe fn sweep(&self, sweep: &Sweep, ports: &mut [Port], [mut lines, mut len]: [usize; 2]) {
        if lines * len == 0 {
            return;
        }
        if ports.iter().all(|port| port.grid.strides[0] == len as isize * port.grid.strides[1]) {
            (lines, len) = (1, lines * len);
        }
        let is_far = ports.iter().any(|port| port.ahead != 0);
        let chunk = if is_far { FAR_CHUNK_BYTES } else { CHUNK_BYTES } / sweep.widest;
        let height = if len * sweep.widest >= LONG_LINE { 1 } else { lines.min(chunk / len) };
        for port in ports.iter_mut().filter(|port| !port.grid.is_contiguous([height, len])) {
            (port.is_copied, port.ahead) = (true, if port.grid.strides[1] == 1 { port.ahead } else { 0 });
        }
        // A lone loop needs no locals, and keeps the processor's own prefetching going.
        if let [call] = &sweep.calls[..]
            && lines == 1
            && ports.iter().all(|port| !port.is_copied)
        {
            // SAFETY: the caller's promise.
            return unsafe { self.run_whole(call, ports, len) };
        }

        let (inputs, outputs) = ports.split_at(sweep.inputs.len());
        let mut places: SmallVec<[*mut u8; 16]> = (0..sweep.locals).map(|local| self.at(local)).collect();
        let mut copied: SmallVec<[_; 8]> = inputs.iter().map(|_| (std::ptr::null_mut(), 0)).collect();
        let (places, copied, level) = (&mut places[..], &mut copied[..], self.level);
        let mut line = 0;
        while line < lines {
            let mut done = 0;
            while done < len {
                // Chunks of a long line end where the first output's cache lines do.
                let excess = outputs[0].grid.at(outputs[0].width, [line, done]).addr() % LINE_BYTES;
                let most = if len > chunk { chunk - (excess >> outputs[0].width.trailing_zeros()) } else { len };
                let size = [height.min(lines - line), most.min(len - done)];
                let count = size[0] * size[1];
                let part = |port: &Port| Grid { pointer: port.grid.at(port.width, [line, done]), ..port.grid };
                let local = |port: &Port| Grid::row_major(self.at(port.local), size[1]);
                for port in ports.iter() {
                    if !port.is_copied {
                        places[port.local] = part(port).pointer;
                    }
                    if port.ahead != 0 {
                        port.prefetch(part(port), size);
                    }
                }
                // SAFETY: the caller's promise, and a loop's local is none of its operands'.
                unsafe {
                    for (port, copied) in inputs.iter().zip(copied.iter_mut()) {
                        // What is broadcast is often there from the last chunk.
                        if port.is_copied && (copied.0 != part(port).pointer || copied.1 < count) {
                            copy_rectangle(level, port.width, local(port), part(port), size);
                            *copied = (part(port).pointer, count);
                        }
                    }
                    for call in &sweep.calls {
                        let operands = call.operands.map(|local| places[local].cast_const());
                        (call.run)(&Runs { level, out: places[call.out], operands, len: count });
                    }
                    for port in outputs.iter().filter(|port| port.is_copied) {
                        copy_rectangle(level, port.width, part(port), local(port), size);
                    }
                }
                done += size[1];
            }
            line += height;
        }
    }
}

impl Port {
    #[inline(always)]
    fn prefetch(&self, part: Grid, size: [usize; 2]) {
        let [lines, len] = if part.is_contiguous(size) { [1, size[0] * size[1]] } else { size };
        for line in 0..lines {
            let first = part.at(self.width, [line, 0]).wrapping_offset(self.ahead);
            (0..(len * self.width).div_ceil(LINE_BYTES)).for_each(|at| prefetch(first.wrapping_add(at * LINE_BYTES)));
        }
    }
}
