//! Copying a small rectangle between any two layouts on the host.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u8x32, u16x8, u16x16, u32x4};

use crate::simd::{
    BLOCK_BYTES, LINE_BYTES, Level, MAX_LANES, load, load_transposed, on_level, prefetch, store, transpose,
};

/// Elements in a plane that repay its start.
pub(crate) const TINY_PLANE: usize = 64;
/// From this many bytes on, the C library copies a line best.
const LONG_LINE: usize = 16 << 10;

/// Where a rectangle's elements are: the first, and the strides between lines and within one.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub pointer: *mut u8,
    pub strides: [isize; 2],
}

impl Grid {
    pub(crate) fn row_major(pointer: *mut u8, len: usize) -> Grid {
        Grid { pointer, strides: [len as isize, 1] }
    }

    #[inline(always)]
    pub(crate) fn at(&self, width: usize, [line, index]: [usize; 2]) -> *mut u8 {
        let offset = line as isize * self.strides[0] + index as isize * self.strides[1];
        self.pointer.wrapping_offset(offset * width as isize)
    }

    #[inline(always)]
    pub(crate) fn is_contiguous(&self, [lines, len]: [usize; 2]) -> bool {
        (len == 1 || self.strides[1] == 1) && (lines == 1 || self.strides[0] == len as isize)
    }
}

/// Copies `size[0]` lines of `size[1]` elements, each of `width` bytes: a power of two up to 16.
///
/// # Safety
/// The elements are aligned and valid in both grids, and those of `to` overlap no others.
pub(crate) unsafe fn copy_rectangle(level: Level, width: usize, to: Grid, from: Grid, size: [usize; 2]) {
    #[inline(never)]
    unsafe fn typed<T: Copy>(level: Level, rectangle: &Rectangle) {
        // SAFETY: the caller's promise.
        on_level!(level, simd => unsafe { rectangle.copy::<_, T>(simd) })
    }
    let rectangle = Rectangle { to, from, size };
    let is_across = size[1] == 1 || (size[0] > 1 && to.strides[0].abs() < to.strides[1].abs());
    let rectangle = &if is_across { rectangle.transposed() } else { rectangle };
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            _ if size.contains(&0) => {}
            1 => typed::<u8>(level, rectangle),
            2 => typed::<u16>(level, rectangle),
            4 => typed::<u32>(level, rectangle),
            8 => typed::<u64>(level, rectangle),
            _ => typed::<[u64; 2]>(level, rectangle),
        }
    }
}

#[derive(Clone, Copy)]
struct Rectangle {
    to: Grid,
    from: Grid,
    size: [usize; 2],
}

/// The first of each `side` among `len` positions. The last one overlaps its neighbour, so that none is cut short.
#[inline(always)]
fn starts(len: usize, side: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(side)).map(move |index| (index * side).min(len - side))
}

// Each method's contract is that of `copy_rectangle`.
impl Rectangle {
    #[inline(always)]
    fn transposed(self) -> Self {
        let swapped = |grid: Grid| Grid { strides: [grid.strides[1], grid.strides[0]], ..grid };
        Rectangle { to: swapped(self.to), from: swapped(self.from), size: [self.size[1], self.size[0]] }
    }

    #[inline(always)]
    fn at<T>(self, line: usize, index: usize) -> (*mut T, *const T) {
        (self.to.at(size_of::<T>(), [line, index]).cast(), self.from.at(size_of::<T>(), [line, index]).cast())
    }

    #[inline(always)]
    unsafe fn copy<S: Simd, T: Copy>(self, simd: S) {
        let ([lines, len], [to, from]) = (self.size, [self.to.strides, self.from.strides]);
        let side = lines.min(len) * size_of::<T>();
        let [is_wide, is_long] = [side, len * size_of::<T>()].map(|bytes| bytes >= size_of::<S::u8s>());
        let has_two_blocks = cfg!(target_arch = "x86_64") && side.min(size_of::<S::u8s>()) >= 2 * BLOCK_BYTES;
        // SAFETY: the caller's promise. Each vector's lanes are as wide as `T`, and x86 has two blocks only with AVX2.
        unsafe {
            match (to[1], from[1], size_of::<T>()) {
                (1, 0 | 1, _) if len * size_of::<T>() < LONG_LINE => match len * size_of::<T>() {
                    ..2 => self.short_lines::<T, 1>(),
                    2..4 => self.short_lines::<T, 2>(),
                    4..8 => self.short_lines::<T, 4>(),
                    8..16 => self.short_lines::<T, 8>(),
                    16..32 => self.short_lines::<T, 16>(),
                    32..64 => self.short_lines::<T, 32>(),
                    _ => self.short_lines::<T, 64>(),
                },
                (1, 0 | 1, _) => self.lines::<T>(),
                _ if to[1] != 1 || from[0] != 1 || lines == 1 => self.lines::<T>(),
                (_, _, 1) if has_two_blocks => self.squares::<S, u8x32<S>>(simd),
                (_, _, 2) if has_two_blocks => self.squares::<S, u16x16<S>>(simd),
                (_, _, 4) if is_wide => self.squares::<S, S::u32s>(simd),
                (_, _, 8) if is_wide => self.squares::<S, S::u64s>(simd),
                (_, 4, 1) if lines == 4 && is_long => self.split_four::<S, S::u8s>(simd),
                (_, 4, 2) if lines == 4 && is_long => self.split_four::<S, S::u16s>(simd),
                (_, 4, 4) if lines == 4 && is_long => self.split_four::<S, S::u32s>(simd),
                (_, 2, _) if lines == 2 => self.split::<T, 2>(),
                (_, 3, _) if lines == 3 => self.split::<T, 3>(),
                (_, 4, _) if lines == 4 => self.split::<T, 4>(),
                _ if (len, to[0]) == (2, 2) => self.weave::<T, 2>(),
                _ if (len, to[0]) == (3, 3) => self.weave::<T, 3>(),
                _ if (len, to[0]) == (4, 4) => self.weave::<T, 4>(),
                (_, _, 1) if side >= BLOCK_BYTES => self.squares::<S, u8x16<S>>(simd),
                (_, _, 2) if side >= BLOCK_BYTES => self.squares::<S, u16x8<S>>(simd),
                (_, _, 4) if side >= BLOCK_BYTES => self.squares::<S, u32x4<S>>(simd),
                _ => self.lines::<T>(),
            }
        }
    }

    /// Contiguous lines, from such lines or from one element each, in moves of `BYTES` or of one element. Unless those
    /// are cache lines, two of them cover a line.
    #[inline(always)]
    unsafe fn short_lines<T: Copy, const BYTES: usize>(self) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.from.strides[1] == 0 { self.moves::<T, BYTES, true>() } else { self.moves::<T, BYTES, false>() }
        }
    }

    #[inline(always)]
    unsafe fn moves<T: Copy, const BYTES: usize, const REPEATS: bool>(self) {
        let ([lines, len], side) = (self.size, (BYTES / size_of::<T>()).max(1));
        let ((mut to, mut from), last) = (self.at::<T>(0, 0), len - side);
        for _ in 0..lines {
            // SAFETY: every move lies in the line.
            unsafe {
                let repeated = [from.read(); LINE_BYTES];
                let put = |at| {
                    to.add(at).copy_from_nonoverlapping(if REPEATS { repeated.as_ptr() } else { from.add(at) }, side)
                };
                put(0);
                // After a line's first move, the others are aligned.
                let mut at = side - to.addr() % BYTES / size_of::<T>();
                while BYTES == LINE_BYTES && at < last {
                    put(at);
                    // An opaque step keeps the compiler from turning these into a call of the C library.
                    at = last.min(at + side);
                }
                if last > 0 {
                    put(last);
                }
            }
            (to, from) = (to.wrapping_offset(self.to.strides[0]), from.wrapping_offset(self.from.strides[0]));
        }
    }

    #[inline(always)]
    unsafe fn lines<T: Copy>(self) {
        // A loop of a few elements costs more to start than to run.
        let is_short = self.size[1] < 8.min(self.size[0]) && self.to.strides[0] < 16;
        let rectangle = if is_short { self.transposed() } else { self };
        let [lines, len] = rectangle.size;
        for line in 0..lines {
            let (to, from) = rectangle.at::<T>(line, 0);
            // SAFETY: the line lies in the rectangle. Constant strides let the compiler use vectors.
            unsafe {
                match (rectangle.to.strides[1], rectangle.from.strides[1]) {
                    (1, 1) => to.copy_from_nonoverlapping(from, len),
                    (1, 0) => {
                        let value = from.read();
                        (0..len).for_each(|index| to.add(index).write(value));
                    }
                    (1, -1) => copy_line((to, 1), (from, -1), len),
                    (1, 2) => copy_line((to, 1), (from, 2), len),
                    (1, 3) => copy_line((to, 1), (from, 3), len),
                    (to_stride, from_stride) => copy_line((to, to_stride), (from, from_stride), len),
                }
            }
        }
    }

    /// Takes `N` lines apart from a source that interleaves them.
    #[inline(always)]
    unsafe fn split<T: Copy, const N: usize>(self) {
        let (to, from) = (std::array::from_fn::<_, N, _>(|line| self.at::<T>(line, 0).0), self.at::<T>(0, 0).1);
        for index in 0..self.size[1] {
            // SAFETY: the elements lie in the rectangle.
            unsafe {
                let values: [T; N] = std::array::from_fn(|line| from.add(index * N + line).read());
                (0..N).for_each(|line| to[line].add(index).write(values[line]));
            }
        }
    }

    /// [`split`](Self::split) of four lines that fill a vector. The compiler's own loop leaves many elements to the end.
    #[inline(always)]
    unsafe fn split_four<S: Simd, V: SimdBase<S>>(self, simd: S) {
        for index in starts(self.size[1], V::LEN) {
            let (to, from) = self.at::<V::Element>(0, index);
            // SAFETY: a vector of each line lies in the rectangle.
            unsafe {
                let (even, odd) = load::<S, V>(simd, from).deinterleave(load::<S, V>(simd, from.add(V::LEN)));
                let from = from.add(2 * V::LEN);
                let later = load::<S, V>(simd, from).deinterleave(load::<S, V>(simd, from.add(V::LEN)));
                let ((first, third), (second, fourth)) = (even.deinterleave(later.0), odd.deinterleave(later.1));
                for (line, vector) in (0..).zip([first, second, third, fourth]) {
                    store(vector, to.offset(line * self.to.strides[0]));
                }
            }
        }
    }

    /// Undoes [`split`](Self::split).
    #[inline(always)]
    unsafe fn weave<T: Copy, const N: usize>(self) {
        let (to, from) = (self.at::<T>(0, 0).0, std::array::from_fn::<_, N, _>(|index| self.at::<T>(0, index).1));
        for line in 0..self.size[0] {
            // SAFETY: the elements lie in the rectangle.
            unsafe {
                let values = from.map(|from| from.add(line).read());
                (0..N).for_each(|index| to.add(line * N + index).write(values[index]));
            }
        }
    }

    /// Transposes squares in registers. One of narrow elements would not fit there, and is done in bands, for which `V`
    /// suits [`load_transposed`].
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the vectors in registers")]
    unsafe fn squares<S: Simd, V: SimdBase<S>>(self, simd: S) {
        let ([lines, len], width) = (self.size, size_of::<V::Element>());
        let height = if width < 4 { BLOCK_BYTES / width } else { V::LEN };
        let (to_stride, from_stride) = (self.to.strides[0], self.from.strides[1]);
        for top in starts(lines, V::LEN) {
            for index in starts(len, V::LEN) {
                let (mut to, from) = self.at::<V::Element>(top, index);
                let source = |lane: usize| from.wrapping_offset(lane as isize * from_stride);
                let fetch = |lane: usize| prefetch(source(lane).wrapping_byte_add(LINE_BYTES));
                for band in 0..V::LEN / height {
                    let mut vectors = [V::splat(simd, V::Element::default()); MAX_LANES];
                    // SAFETY: the square lies in the rectangle, and the caller vouches for the vector.
                    unsafe {
                        if width < 4 {
                            (band * height..).take(height).for_each(fetch);
                            vectors = load_transposed(simd, from.add(band * height), from_stride);
                        } else {
                            for vector in 0..height {
                                fetch(vector);
                                vectors[vector] = load(simd, source(vector));
                            }
                            transpose(&mut vectors);
                        }
                        for vector in 0..height {
                            prefetch(to.wrapping_byte_add(2 * LINE_BYTES));
                            store(vectors[vector], to);
                            to = to.wrapping_offset(to_stride);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_line<T>(to: (*mut T, isize), from: (*const T, isize), len: usize) {
    for index in 0..len as isize {
        // SAFETY: the caller vouches for `len` elements at these strides.
        unsafe { to.0.offset(index * to.1).write(from.0.offset(index * from.1).read()) }
    }
}
