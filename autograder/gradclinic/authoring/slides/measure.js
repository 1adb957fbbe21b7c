// What is wrong with the layout of the slide on show. Sizes are in the slide's own pixels.
async () => {
  await document.fonts.ready;
  const slide = Reveal.getCurrentSlide();
  const scale = Reveal.getScale();
  const frame = slide.getBoundingClientRect();
  const padding = getComputedStyle(slide);
  const right = frame.right - parseFloat(padding.paddingRight) * scale;
  const bottom = frame.bottom - parseFloat(padding.paddingBottom) * scale;
  const problems = [];
  let tall = 0;
  let wide = 0;
  for (const element of slide.querySelectorAll(":scope > :not(aside), :scope > :not(aside) *")) {
    if (element.closest("svg > *")) continue;
    const box = element.getBoundingClientRect();
    tall = Math.max(tall, (box.bottom - bottom) / scale);
    wide = Math.max(wide, (box.right - right) / scale);
    if (element.matches("div, p, pre")) {
      wide = Math.max(wide, element.scrollWidth - element.clientWidth);
    }
  }
  if (tall > 1) problems.push(`is ${Math.round(tall)} px too tall`);
  if (wide > 1) problems.push(`is ${Math.round(wide)} px too wide`);
  for (const image of slide.querySelectorAll(".picture img")) {
    // A lesson's PNG has two pixels for each one that it takes in the notebook.
    const zoom = 2 * Math.min(
      image.clientWidth / image.naturalWidth,
      image.clientHeight / image.naturalHeight,
    );
    if (zoom < 1) {
      problems.push(`shrinks its figure to ${Math.floor(100 * zoom)}% of its size in the lesson`);
    }
  }
  return problems;
}
