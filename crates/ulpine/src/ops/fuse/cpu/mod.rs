//! Programs on the CPU: each step runs over a piece small enough to stay in the cache until the next one.

mod machine;
mod script;
mod tree;

use std::ops::Range;

use machine::{Machine, Piece};
pub(super) use script::Script;

use super::geometry::{ALONG, Geometry, ROWS};
use super::pass::{Cut, Engine, Pass};
use crate::Result;
use crate::device::{Buffer, Device};
use crate::expr::program::Program;
use crate::simd::LINE_BYTES;
use crate::threads::Threads;

/// Elements in a piece, where rows allow: a few runs of them fit the first-level cache.
pub(super) const PIECE: usize = 1024;
/// Elements in a piece that holds whole rows, or many of them; these fit the second-level cache.
const LARGE_PIECE: usize = 1 << 15;
/// Rows shorter than this are walked across, so that loops are long enough to be vectorised.
const SHORT_ROW: usize = 16;
/// Elements times steps that are worth a thread.
const GRAIN: usize = 1 << 18;

pub(super) struct Interpreter<'a> {
    pub scalars: &'a [u64],
}

/// The most that a piece covers.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub size: [usize; 2],
    /// Whether neighbouring values in a piece belong to different rows.
    pub across: bool,
}

impl Tile {
    fn choose(program: &Program, geometry: &Geometry) -> Tile {
        let (rows, length) = (geometry.count(ROWS), geometry.count(ALONG).max(1));
        let across = rows >= SHORT_ROW && (geometry.across || length < SHORT_ROW);
        // A long program has many runs, which together must stay small.
        let large = (LARGE_PIECE >> (program.steps.len() / 64).min(5)).max(PIECE);
        let size = match (program.rounds, across) {
            (0, true) if geometry.across => [rows.min(128), length.min(32)],
            (0, _) => [rows.min(PIECE / length).max(1), length.min(PIECE)],
            (_, true) if length <= large / 64 => [rows.min((PIECE / length.next_power_of_two()).max(64)), length],
            (_, true) => {
                let rows = rows.min(large / 32);
                [rows, length.min(large / rows.next_power_of_two())]
            }
            (_, false) if length <= large => [rows.min(PIECE / length).max(1), length],
            (_, false) => [1, large.min(4 * PIECE)],
        };
        Tile { size, across }
    }

    /// Pieces over the rows, and along each.
    fn pieces(&self, geometry: &Geometry) -> [usize; 2] {
        [ROWS, ALONG].map(|space| geometry.count(space).div_ceil(self.size[space]).max(1))
    }

    /// The pieces of these numbers, which run through memory in order.
    fn numbered(&self, geometry: &Geometry, numbers: Range<usize>) -> impl Iterator<Item = Piece> {
        let (pieces, counts) = (self.pieces(geometry), [ROWS, ALONG].map(|space| geometry.count(space)));
        numbers.map(move |number| {
            let at = match self.across {
                true => [number % pieces[ROWS], number / pieces[ROWS]],
                false => [number / pieces[ALONG], number % pieces[ALONG]],
            };
            let start = [ROWS, ALONG].map(|space| at[space] * self.size[space]);
            let size = [ROWS, ALONG].map(|space| self.size[space].min(counts[space] - start[space]));
            Piece { start, size, segment: at[ALONG] }
        })
    }

    /// Values in a piece whose rows are padded for a tree.
    pub(super) fn capacity(&self) -> usize {
        self.size[ROWS] * self.size[ALONG].next_power_of_two()
    }
}

impl Engine for Interpreter<'_> {
    type Tile = Tile;

    fn tile(&self, program: &Program, geometry: &Geometry) -> (Tile, Option<Cut>) {
        let tile = Tile::choose(program, geometry);
        let segments = tile.pieces(geometry)[ALONG];
        (tile, (program.rounds > 0 && segments > 1).then_some(Cut { segments, across: tile.across }))
    }

    fn scratch(&self, bytes: usize) -> Result<(u64, Option<Buffer>)> {
        Buffer::new(&Device::cpu(), bytes).map(|memory| (memory.address(), Some(memory)))
    }

    unsafe fn launch(&self, pass: &Pass, geometry: &Geometry, tile: &Tile) -> Result<()> {
        let (script, total) = (pass.script()?, tile.pieces(geometry).iter().product::<usize>());
        let threads =
            Threads::for_work((geometry.count(ROWS) * geometry.count(ALONG)).saturating_mul(script.weight + 2), GRAIN)?;
        let room = Machine::room(script, tile);
        let memory = Buffer::new(&Device::cpu(), threads.count() * room)?;

        // Long tasks keep threads off each other's pages, and several for each thread even out their speeds.
        let task = total.div_ceil(if threads.count() > 1 { 8 * threads.count() } else { 1 });
        threads.for_each_on_worker((0..total).step_by(task), |worker, first| {
            let own = (memory.address() as usize + worker * room) as *mut u8;
            // SAFETY: no other running task has this room, and pieces do not meet. The rest is the caller's promise.
            unsafe {
                let mut machine = Machine::new(script, geometry, self.scalars, tile, own);
                tile.numbered(geometry, first..total.min(first + task)).for_each(|piece| machine.run(&piece));
            }
        });
        Ok(())
    }
}

/// Runs a short elementwise program on this thread.
///
/// # Safety
/// As for [`Engine::launch`].
pub(super) unsafe fn run_alone(program: &Program, script: &Script, geometry: &Geometry, scalars: &[u64]) {
    let tile = Tile::choose(program, geometry);
    let mut room = Box::<[u8]>::new_uninit_slice(Machine::room(script, &tile) + LINE_BYTES);
    let room = room.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's promise, and the room is ours.
    unsafe {
        let mut machine =
            Machine::new(script, geometry, scalars, &tile, room.add(room.addr().wrapping_neg() % LINE_BYTES));
        tile.numbered(geometry, 0..tile.pieces(geometry).iter().product()).for_each(|piece| machine.run(&piece));
    }
}

impl Pass {
    pub(super) fn script(&self) -> Result<&Script> {
        match self.script.get() {
            Some(script) => Ok(script),
            None => Script::new(&self.program).map(|script| self.script.get_or_init(|| script)),
        }
    }
}
