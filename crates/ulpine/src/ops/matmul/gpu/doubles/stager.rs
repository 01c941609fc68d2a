//! One float64 operand's way from the caller's memory into its stages.

use ulpine_kernel::prelude::*;
use ulpine_kernel::tile::Window;

use super::super::params::Lines;
use super::{Doubles, DoublesShape};

/// Rows of a stage are this much longer than their contents, so that half a warp meets every bank.
pub(super) const PADDING: u32 = 4;
/// Neighbours in memory that a thread copies together, where they are aligned.
pub(super) const PAIR: u32 = 2;

/// An operand that runs along K lies in a stage as `[line][k]`, and another as `[k][line]`.
pub(super) struct Stager {
    shape: DoublesShape,
    side: usize,
    along_k: bool,
    /// The elements in each copy.
    width: u32,
    operand: Lines,
    pub stages: Shared<f64>,
    /// This thread's next copy; the line and K of its first in a stage; and how they grow with each of its passes.
    from: Var<Pointer<f64, GlobalSpace>>,
    place: [Val<u32>; 2],
    pass: [u32; 2],
    pub passes: u32,
    lines_left: Val<i32>,
}

impl Stager {
    /// For the tile whose first value is at `corner`, from where the operand has `count` lines.
    pub(super) fn new(kernel: &Doubles, side: usize, operand: Lines, corner: Global<f64>, count: Val<u32>) -> Stager {
        let (shape, along_k, width) = (kernel.shape, kernel.along_k[side], if kernel.paired[side] { PAIR } else { 1 });
        let (lines, depth) = (shape.tile[side], shape.warps.depth);
        let (ours, all) = (thread_index() * width, kernel.threads() * width);
        let (place, pass) = match along_k {
            true => ([ours / depth, ours % depth], [all / depth, 0]),
            false => ([ours % lines, ours / lines], [0, all / lines]),
        };
        Stager {
            shape,
            side,
            along_k,
            width,
            operand,
            stages: shared_array("stages", kernel.stages() * shape.staged_len(side)),
            from: Var::new(
                corner.at(place[0].cast::<i64>() * operand.line_stride() + place[1].cast::<i64>() * operand.k_stride()),
            ),
            place,
            pass,
            passes: lines * depth / all,
            lines_left: (count - place[0]).cast(),
        }
    }

    /// The distances in a stage between lines, and between values of K.
    fn pitches(&self) -> [u32; 2] {
        if self.along_k { [self.shape.warps.depth + PADDING, 1] } else { [1, self.shape.tile[self.side] + PADDING] }
    }

    fn at(&self, slot: Val<u32>, line: Val<u32>, k: Val<u32>) -> Shared<f64> {
        let pitches = self.pitches();
        self.stages.at(slot * self.shape.staged_len(self.side) + line * pitches[0] + k * pitches[1])
    }

    /// Starts the thread's next copy, of a stage in which `k_left` values exist. The rest become +0.
    pub(super) fn fetch(&self, copies: &mut Copies, pass: u32, slot: Val<u32>, k_left: Val<i32>) {
        let ([line, k], [more_lines, more_k], pitches) =
            (self.place, self.pass.map(|more| more * pass), self.pitches());
        let (to, from) = (self.at(slot, line, k).plus(more_lines * pitches[0] + more_k * pitches[1]), self.from.get());
        let exists = self.lines_left.gt(more_lines as i32) & (k_left - k.cast::<i32>()).gt(more_k as i32);
        copies.start_if(to, from, self.width as usize, exists);
        let onward = match pass + 1 < self.passes {
            true => self.pass.map(i64::from),
            false => [-i64::from(more_lines), i64::from(self.shape.warps.depth - more_k)],
        };
        self.from.set(from.at(self.operand.line_stride() * onward[0] + self.operand.k_stride() * onward[1]));
    }

    /// The slice of a stage that starts at `line` and `k`, as a part of A or of B.
    pub(super) fn staged(&self, slot: Val<u32>, line: Val<u32>, k: u32) -> Window<f64, SharedSpace> {
        let [line_pitch, k_pitch] = self.pitches();
        let (first, pitch) = (self.at(slot, line, constant(0)).plus(k * k_pitch), line_pitch.max(k_pitch));
        if self.along_k == (self.side == 0) {
            Window::row_major(first, pitch)
        } else {
            Window::column_major(first, pitch)
        }
    }
}
