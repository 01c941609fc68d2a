//! A sweep's loops over one piece, a chunk at a time, so that what they pass each other stays in the nearest cache.

use smallvec::SmallVec;

use super::chain::Place;
use super::lines::Apply;
use super::script::{Call, Sweep};
use crate::expr::cpu::{Loop, Runs};
use crate::ops::copy::{Grid, copy_rectangle};
use crate::simd::{LINE_BYTES, Level, prefetch_run};

/// The most bytes of one value in a chunk.
pub(super) const CHUNK_BYTES: usize = 4096;
/// The same where arrays come from memory, which stays busy only if each burst of prefetches soon follows the last.
const FAR_CHUNK_BYTES: usize = 2048;
/// Bytes in a line from which calling each loop on it costs less than putting several lines together first.
const LONG_LINE: usize = 768;

/// Where one of a sweep's inputs or outputs is.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub place: Place,
    pub width: usize,
    pub local: usize,
    /// Whether each chunk is copied to or from the local. Otherwise loops use the place itself, if they can.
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
    unsafe fn run_whole(&self, run: Loop, call: &Call, ports: &[Port], len: usize) {
        let out = &ports[ports.len() - 1];
        let head = out.place.grid.pointer.addr().wrapping_neg() % LINE_BYTES / out.width;
        let head = if len >= CHUNK_BYTES { head } else { 0 };
        for (first, len) in [(0, head), (head, len - head)].into_iter().filter(|&(_, len)| len > 0) {
            // A lone loop's locals are the numbers of its ports.
            let runs = self.runs(call, |local| ports[local].part([0, first]).pointer, len);
            // SAFETY: the caller vouches for the ports.
            unsafe { run(&runs) };
        }
    }

    #[inline(always)]
    fn runs(&self, call: &Call, at: impl Fn(usize) -> *mut u8, len: usize) -> Runs {
        let operands = std::array::from_fn(|index| at(*call.operands.get(index).unwrap_or(&call.out)).cast_const());
        Runs { level: self.level, out: at(call.out), operands, len }
    }

    /// # Safety
    /// The ports are the sweep's inputs and then its outputs, each valid for `lines` of `len` values. An output overlaps
    /// no other port, except an input element for element, and then it is copied. There are locals for the sweep, each as
    /// large as a chunk or the piece.
    pub(super) unsafe fn sweep(&self, sweep: &Sweep, ports: &mut [Port], [mut lines, mut len]: [usize; 2]) {
        if lines * len == 0 {
            return;
        }
        if ports.iter().all(|port| port.place.grid.strides[0] == len as isize * port.place.grid.strides[1]) {
            (lines, len) = (1, lines * len);
        }
        let (level, input_count) = (self.level, sweep.inputs.len());
        let suits_a_chain = |(index, port): (usize, &Port)| match port.place.grid.strides[1] {
            _ if len == 1 => true,
            0 => index < input_count,
            stride => stride == 1,
        };
        // A lone loop needs no locals, and keeps the processor's own prefetching going.
        if let [call] = &sweep.calls[..] {
            // SAFETY: the caller's promise, and the guards check the strides. A chain may work in place.
            unsafe {
                match call.run {
                    Apply::Chain(ref chain) if ports.iter().enumerate().all(suits_a_chain) => {
                        let operand = |link: usize| ports[call.operands[link]].place;
                        return chain.run(level, operand, ports[call.out].place, [lines, len]);
                    }
                    Apply::Loop(run)
                        if ports.iter().all(|port| !port.is_copied && port.is_contiguous([lines, len])) =>
                    {
                        return self.run_whole(run, call, ports, lines * len);
                    }
                    _ => {}
                }
            }
        }

        let is_far = ports.iter().any(|port| port.place.ahead != 0);
        let chunk = if is_far { FAR_CHUNK_BYTES } else { CHUNK_BYTES } >> sweep.widest.trailing_zeros();
        let is_scattered = |port: &Port, size| sweep.is_dense[port.local] && !port.is_contiguous(size);
        let is_by_line = len * sweep.widest >= LONG_LINE && ports.iter().any(|port| is_scattered(port, [lines, len]));
        let height = if is_by_line { 1 } else { lines.min(chunk / len).max(1) };
        for (index, port) in ports.iter_mut().enumerate() {
            port.is_copied |= is_scattered(port, [height, len]) || !suits_a_chain((index, port));
        }

        let (inputs, outputs) = ports.split_at(input_count);
        // Lines lie as far apart in a local as they are long, or else a chunk is one line.
        let local = |local: usize| Place { grid: Grid::row_major(self.at(local), len), ahead: 0 };
        let mut places: SmallVec<[Place; 12]> = (0..sweep.locals).map(local).collect();
        let mut copied: SmallVec<[_; 8]> = inputs.iter().map(|_| (std::ptr::null_mut(), 0)).collect();
        let (places, copied) = (&mut places[..], &mut copied[..]);
        let mut line = 0;
        while line < lines {
            let mut done = 0;
            while done < len {
                // Chunks of a long line end where the first output's cache lines do.
                let excess = outputs[0].part([line, done]).pointer.addr() % LINE_BYTES;
                let most = if len > chunk { chunk - (excess >> outputs[0].width.trailing_zeros()) } else { len };
                let size = [height.min(lines - line), most.min(len - done)];
                let count = size[0] * size[1];
                let part = |port: &Port| port.part([line, done]);
                for port in ports.iter() {
                    // A chain does its own prefetching.
                    let is_plain = port.is_copied || sweep.is_dense[port.local];
                    if !port.is_copied {
                        places[port.local] =
                            Place { grid: part(port), ahead: if is_plain { 0 } else { port.place.ahead } };
                    }
                    if is_plain && port.place.ahead != 0 {
                        port.prefetch(part(port), size);
                    }
                }
                // SAFETY: the chunk lies in every port and fits a local. What a loop could not take in its place is
                // copied, and a loop's local is none of its operands'.
                unsafe {
                    for (port, copied) in inputs.iter().zip(copied.iter_mut()) {
                        // What is broadcast is often there from the last chunk.
                        if port.is_copied && (copied.0 != part(port).pointer || copied.1 < count) {
                            copy_rectangle(level, port.width, places[port.local].grid, part(port), size);
                            *copied = (part(port).pointer, count);
                        }
                    }
                    for call in &sweep.calls {
                        match call.run {
                            Apply::Loop(run) => run(&self.runs(call, |local| places[local].grid.pointer, count)),
                            Apply::Chain(ref chain) => {
                                chain.run(level, |link| places[call.operands[link]], places[call.out], size);
                            }
                        }
                    }
                    for port in outputs.iter().filter(|port| port.is_copied) {
                        copy_rectangle(level, port.width, part(port), places[port.local].grid, size);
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
    fn part(&self, start: [usize; 2]) -> Grid {
        Grid { pointer: self.place.grid.at(self.width, start), ..self.place.grid }
    }

    #[inline(always)]
    fn is_contiguous(&self, size: [usize; 2]) -> bool {
        self.place.grid.is_contiguous(size)
    }

    #[inline(always)]
    fn prefetch(&self, part: Grid, size: [usize; 2]) {
        let [lines, len] = if part.is_contiguous(size) { [1, size[0] * size[1]] } else { size };
        for line in 0..lines {
            let first = part.at(self.width, [line, 0]).wrapping_offset(self.place.ahead);
            prefetch_run(first, len * self.width);
        }
    }
}
