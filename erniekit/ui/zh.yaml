# Simplified Chinese, model-written. Each key is the English text: see language.py.

# The templates' texts.
page:
  Comparison: 对比
  As each run scored itself: 各次训练自己的评估
  Runs on other data have other held-out rows, and then these figures do not compare.: 数据不同，留出的行也不同，这时这些数字不可比。
  Metric: 指标
  Verdict: 结论
  Settings that differ: 不同的设置
  Setting: 设置
  None.: 没有。
  On the same rows: 在相同的行上
  Score them on the same rows: 在相同的行上评估
  ? Each model answers the first run's held-out rows. That tells a real difference from chance, and shows the rows that changed.
  : 每个模型都回答第一次训练留出的行。这样可以区分真实差异和偶然波动，并看到哪些行变了。
  ? On {rows}. Under each value is the 95% interval of its difference from the first run. If that includes 0, the difference may be chance.
  : 共 {rows}。每个数值下方是它与第一次训练之差的 95% 区间。区间包含 0 时，差异可能出于偶然。
  Rows on which {run} is better: '{run} 更好的行'
  Rows on which {run} is worse: '{run} 更差的行'
  Expected: 参考答案
  These 25 changed most.: 这是变化最大的 25 行。
  Data: 数据
  See what the model will learn from, before any time is spent.: 开始训练之前，先看看模型会学到什么。
  Data file: 数据文件
  Bring a spreadsheet of examples: 准备一张示例表格
  One column for what the model is asked, and one for what it should answer. A few hundred rows are enough.: 一列是向模型提的问题，一列是它应给出的回答。几百行就够了。
  Choose a file in the folder: 选择文件夹中的文件
  Open: 打开
  Upload a file: 上传文件
  Take the example: 使用示例数据
  ? 'Or drop it here: Excel, CSV, JSON Lines or Parquet, of up to {size}. For images, upload the folder that holds the table and the images.'
  : 也可以拖到这里：Excel、CSV、JSON Lines 或 Parquet，最大 {size}。如有图片，请上传同时包含表格和图片的文件夹。
  Reading the file …: 正在读取文件…
  Checking every row. The first time, this fetches the tokenizer and indexes the file …: 正在检查每一行。首次需要下载分词器并为文件建立索引…
  Prompt: 提问
  Answer: 回答
  System prompt: 系统提示词
  Images: 图片
  Better answer: 较好的回答
  Worse answer: 较差的回答
  Good or bad: 好坏标签
  Text: 文本
  Columns: 列
  Continue to a new run: 下一步：新建训练
  Choose which column is the prompt, and which is the answer.: 请选择哪一列是提问，哪一列是回答。
  Take {prompt} and {answer}: 使用 {prompt} 和 {answer}
  Details: 详情
  Automatic: 自动
  Task, model and file options: 任务、模型和文件选项
  Encoding: 编码
  Faulty rows: 有错的行
  Stop the run: 停止训练
  Leave them out: 跳过这些行
  Sheet: 工作表
  Check: 检查
  Rows: 行
  Faulty: 有错
  Dropped or trimmed: 丢弃或截短
  Duplicates: 重复
  A run will leave the faulty rows out.: 训练时会跳过有错的行。
  A run would stop at the faulty rows. Fix them and upload the file again, or leave them out.: 有错的行会使训练无法开始。请修正后重新上传，或跳过这些行。
  Line {line}: 行 {line}
  The same as line {line}.: 与第 {line} 行相同。
  These are the first {count}. `erniekit check --json` lists all.: 这里只列出前 {count} 条。`erniekit check --json` 会列出全部。
  Tokens in a row: 每行的 token 数
  Trained tokens in a row: 每行参与训练的 token 数
  median {median}, longest {longest}: 中位数 {median}，最长 {longest}
  What is trained: 训练的内容
  The model reads all of this text, and learns to write only the part that is: 模型会读到全部文本，但只学习写出
  marked like this: 这样标出的部分
  The image of the row: 该行的图片
  Line: 行号
  There are no rows here.: 这里没有数据行。
  Error: 错误
  This page is closed: 无权访问此页面
  This cannot be shown: 无法显示
  See all runs: 查看所有训练
  Skip to the content: 跳到正文
  Screens: 页面
  New run: 新建训练
  Runs: 训练列表
  Results: 结果
  Try it: 试用
  Folder: 文件夹
  The server does not answer. Runs go on without it. Start `erniekit ui` again, and open the address that it prints.: 服务没有响应，训练不受影响。请重新运行 `erniekit ui`，并打开它输出的地址。
  This page needs JavaScript.: 此页面需要 JavaScript。
  The defaults are chosen from your data. Change only what you need to.: 默认值根据你的数据选定，只需修改必要的项。
  There is no data yet: 还没有数据
  Upload a file, or take the example.: 请上传文件，或使用示例数据。
  Add data: 添加数据
  Name: 名称
  After the data file: 按数据文件命名
  Plan: 计划
  Planning the run. The first time, this fetches the tokenizer and indexes the file …: 正在生成计划。首次需要下载分词器并为文件建立索引…
  Other settings: 其他设置
  Search: 搜索
  Search the settings: 搜索设置
  No setting matches.: 没有匹配的设置。
  'Default: {value}': 默认：{value}
  Default: 默认
  Choose a data file to see the steps and the memory that the run needs.: 选择数据文件后，这里会显示训练所需的步数和内存。
  Start the run: 开始训练
  Tune {model} with {method}, as {stage}.: 用 {method} 对 {model} 做 {stage} 训练。
  Steps: 步数
  '{rows} each': 每步 {rows}
  Trained rows: 训练行数
  'epochs: {count}': 轮数：{count}
  Held-out rows: 留出的行
  for the verdict: 用于得出结论
  Estimating the memory …: 正在估算内存…
  The same from a terminal: 在终端中做同样的训练
  Command, in {folder}: 命令（在 {folder} 中运行）
  Weights: 权重
  Gradients: 梯度
  Optimizer: 优化器
  Activations: 激活值
  Attention: 注意力
  Head: 输出层
  Overhead: 其他开销
  Memory on {device}: '{device} 上的内存'
  about {peak} of {total}: 约 {peak}，共 {total}
  about {peak}: 约 {peak}
  Share of the memory: 内存占比
  This machine has no such device.: 这台机器没有该设备。
  'It does not fit. Each of these does:': 内存不够。改用以下任一组设置即可：
  It does not fit. Use a smaller model, or more memory.: 内存不够。请换用更小的模型，或增加内存。
  Loading …: 加载中…
  Waiting: 等待中
  Preparing: 准备中
  Running: 运行中
  Evaluating: 评估中
  Stopping: 停止中
  Finished: 已完成
  Stopped: 已停止
  Failed: 失败
  Better: 变好
  Worse: 变差
  Not clear: 不确定
  The same: 相同
  No better: 没有变好
  Not learned: 没有学会
  Answer like the examples: 照示例回答
  Classify with a score head: 用分类头做分类
  Prefer one of two answers: 学习两个回答间的偏好
  Learn from good and bad answers: 从好回答和坏回答中学习
  Continue plain text: 续写纯文本
  Learn from rewards: 从奖励中学习
  Learn from a teacher model: 向教师模型学习
  Train a reward model: 训练奖励模型
  Task: 任务
  'Automatic: {choice}': 自动：{choice}
  Automatic, from the data: 根据数据自动选择
  Model: 模型
  A small one that suits the data: 适合该数据的小模型
  A name on Hugging Face, or a model's folder.: Hugging Face 上的名称（魔搭写作 modelscope:名称），或模型文件夹。
  A file is over the limit of {size} for an upload. Copy it into the folder instead.: 文件超过了 {size} 的上传上限。请直接把它复制到文件夹中。
  Upload a folder: 上传文件夹
  Uploading: 正在上传
  Run: 训练
  Previous: 上一页
  Next: 下一页
  '{first} to {last} of {total}': '{first}–{last}，共 {total}'
  Copied: 已复制
  Copy: 复制
  Step {step}: 第 {step} 步
  It starts when the device is free.: 设备空闲后开始。
  Progress: 进度
  '{done} of {total}': '{done} / {total}'
  Stop: 停止
  Device: 设备
  There are no results yet: 还没有结果
  When a run has finished, this says whether the model got better, and on which rows.: 训练完成后，这里会说明模型是否变好，以及在哪些行上变好。
  'What to try:': 可以尝试：
  Before and after: 训练前后
  Before: 训练前
  After: 训练后
  On rows that were held out of training. For a loss or a distance, lower is better.: 在未参与训练的留出行上测得。损失和距离越低越好。
  Confusion matrix: 混淆矩阵
  no class: 非类别
  A row is the expected class, and a column the model's answer.: 行是真实类别，列是模型的回答。
  Class: 类别
  Precision: 精确率
  Recall: 召回率
  Most confused: 最易混淆
  Answered as: 被答成
  Average of the classes: 各类别平均
  Confidence at least: 置信度不低于
  Rows kept: 保留行数
  Share kept: 保留比例
  Accuracy: 准确率
  By class: 按类别
  Compare: 对比
  The other run: 另一次训练
  To compare more than two, tick them in the list of runs.: 要对比两次以上的训练，请在训练列表中勾选。
  Worst: 最差
  Got better: 变好
  Got worse: 变差
  All: 全部
  Which rows: 显示哪些行
  Every answer has a perfect score.: 所有回答都是满分。
  There are no such rows.: 没有这样的行。
  New run from these settings: 以此设置新建训练
  See the results: 查看结果
  Resume: 继续训练
  Once the cause is gone, Resume goes on from the last checkpoint. To change a setting, make a new run from these settings.: 排除原因后，“继续训练”会从最近的检查点接着训练。如需修改设置，请以此设置新建训练。
  Waiting for the device. It is taken by {run}.: 正在等待设备，{run} 排在前面。
  Starting …: 正在启动…
  Loading the model, and scoring it before training …: 正在加载模型，并做训练前的评估…
  Scoring the tuned model, and saving it …: 正在评估并保存微调后的模型…
  Saving a checkpoint, and stopping …: 正在保存检查点并停止…
  Step {step} of {steps}: 第 {step} 步，共 {steps} 步
  No step was taken.: 还没有训练任何一步。
  '{time} left': 剩余 {time}
  Resume goes on from here.: “继续训练”会从这里接着训练。
  Curves: 曲线
  training: 训练
  held-out: 留出
  Log: 日志
  Download all of it: 下载完整日志
  Nothing has been logged yet.: 还没有日志。
  Every run in this folder. They go on when you close the page.: 此文件夹中的所有训练。关闭页面后，训练仍会继续。
  There are no runs yet: 还没有训练
  Begin with your data. Runs that you start from a terminal appear here too.: 先从数据开始。在终端启动的训练也会出现在这里。
  Compare {run}: 对比 {run}
  Unreadable: 无法读取
  Compare the ticked runs: 对比勾选的训练
  There is no tuned model yet: 还没有微调好的模型
  When a run has finished, you can chat with its model, have it answer a file, and export it.: 训练完成后，可以与模型对话、让它回答整个文件，并将其导出。
  Chat: 对话
  New chat: 新对话
  This model gives scores, and writes no text. Have it answer a file below.: 这个模型只打分，不生成文本。可以在下方让它处理文件。
  The base model and the tuned one answer side by side, with the same system prompt.: 基座模型和微调后的模型使用相同的系统提示词，并排作答。
  Message: 消息
  Enter sends, and Shift+Enter begins a new line: Enter 发送，Shift+Enter 换行
  Add an image: 添加图片
  Send: 发送
  Base model: 基座模型
  Tuned model: 微调后的模型
  cut off: 已截断
  Loading the model …: 正在加载模型…
  Answer a file: 批量预测
  ? Each row gets the tuned model's answer in a new column. The file needs the same columns as the training data, but no answers.
  : 微调后的模型会回答每一行，回答写入新的一列。文件的列需与训练数据相同，但不必有答案。
  Save as: 保存格式
  Answer the rows: 开始预测
  Download {file}: 下载 {file}
  'Rows without an answer: {count}. The column error says why.': 有 {count} 行没有回答，原因见 error 列。
  'Answers that were cut off at {limit} tokens: {count}.': 有 {count} 条回答在 {limit} 个 token 处被截断。
  Answer the same file again to go on from there.: 再次预测同一个文件，即可从中断处继续。
  Export: 导出
  Export the model: 导出模型
  The whole model is in `{path}`, with a model card that says how to load it.: 完整的模型在 `{path}` 中，其中的模型卡说明了如何加载。
  Writes one whole model in the Hugging Face format, with the adapter merged.: 合并适配器，以 Hugging Face 格式写出完整的模型。
  '{hours} h {minutes} min': '{hours} 小时 {minutes} 分钟'
  '{minutes} min': '{minutes} 分钟'
  '{seconds} s': '{seconds} 秒'
  '{count} rows': '{count} 行'
  '{count} images': '{count} 张图片'
  '{count} tokens': '{count} 个 token'
  '{count} packs': '{count} 个打包序列'
  Data and held-out rows: 数据与留出的行
  Rows and prompts: 行与提示词
  Long rows, faulty rows and packing: 过长的行、有错的行与打包
  Images and the cache: 图片与缓存
  Model and LoRA: 模型与 LoRA
  Length of the run: 训练长度
  Preferences: 偏好学习
  GRPO and distillation: GRPO 与蒸馏
  MoE: MoE（混合专家）
  Logging: 日志记录
  Evaluation: 评估
  Checkpoints: 检查点
  Devices and memory: 设备与内存

# The settings' meanings, from config/arguments.py.
settings:
  A weight for each source; 0 drops it. Without weights, an epoch has every row once.: 每个数据源的权重，0 表示不用。不设权重时，每轮把每行训练一次。
  ? 'Forces a row format, for all sources or for each: `auto`, `table`, `detection`, `hh`, `messages`, `sharegpt`, `erniekit`, `erniekit_vl`, `alpaca`, `pairs`, `openai_preference`, `gemini`, `exchanges`, `moss`, `ultrachat`, `input`, `classification` or `text`. `chatml` means `messages`.'
  : 强制指定行格式，可对所有数据源或逐个指定：`auto`、`table`、`detection`、`hh`、`messages`、`sharegpt`、`erniekit`、`erniekit_vl`、`alpaca`、`pairs`、`openai_preference`、`gemini`、`exchanges`、`moss`、`ultrachat`、`input`、`classification`、`text`。`chatml` 即 `messages`。
  Evaluation sources, written like `train_dataset_path`.: 评估用的数据源，写法同 `train_dataset_path`。
  0 drops an evaluation source. Every row of the others counts once.: 0 表示不用某个评估数据源。其余数据源的每行各算一次。
  Forces the evaluation sources' row format, like `train_dataset_type`.: 强制指定评估数据源的行格式，同 `train_dataset_type`。
  ? The fraction of each training source held out, if there is no evaluation file. From 2 on, it is a number of rows, which the sources share.
  : 没有评估文件时，从每个训练数据源留出的比例。大于等于 2 时表示行数，由各数据源分摊。
  'For a trial run: read only the first N rows of each training and evaluation source.': 用于试跑：每个训练和评估数据源只读前 N 行。
  'Mixing: `random`, `concat`, `interleave_under` or `interleave_over`.': 混合方式：`random`、`concat`、`interleave_under` 或 `interleave_over`。
  ? 'Your names for known fields, as in `{prompt: Message, completion: Reply}`. A value may be a pattern, as in `"{Channel}: {Message}"`, or empty to leave that field out.'
  : '你的列名与已知字段的对应，如 `{prompt: Message, completion: Reply}`。值可以是模板，如 `"{Channel}: {Message}"`；留空则忽略该字段。'
  The encoding of text files that have no byte-order mark.: 没有字节顺序标记（BOM）的文本文件的编码。
  Your own reader, as `file.py:Class`.: 你自己的读取器，写作 `file.py:Class`。
  ? 'The chat template: a Jinja file, `chatml` for the built-in one, or the name of one of the model''s templates. By default, the model''s.'
  : 对话模板：Jinja 文件、内置的 `chatml`，或模型自带的某个模板的名称。默认用模型自己的。
  'Chat template variables, as in `{enable_thinking: false}`. A row''s own override them.': '对话模板的变量，如 `{enable_thinking: false}`。行内自带的变量优先。'
  The system prompt of rows that have none.: 没有系统提示词的行所用的系统提示词。
  ? 'GRPO: [functions that the model may call](rewards.md#tools), as `file.py:function`, or from Python as callables. Every prompt gets their schemas.'
  : GRPO：模型可以调用的函数，写作 `file.py:function`，或在 Python 中直接传入。每条提问都会带上它们的 schema。
  Special tokens that the data's text may spell, or `all`. Others are read as plain text.: 允许在数据文本中出现的特殊 token，或 `all`。其余按普通文本处理。
  Tokens to add to the vocabulary, as in `<plan>,</plan>`. Their embeddings are trained.: 要加入词表的 token，如 `<plan>,</plan>`。它们的词向量会参与训练。
  Train `all` assistant turns, or the `last` only.: 训练助手的所有轮次（`all`），或只训练最后一轮（`last`）。
  The most tokens in a pack (a packed sequence).: 一个打包序列最多包含的 token 数。
  'For a row longer than `max_seq_len`: `trim`, `trim_oldest`, `drop` or `error`.': 如何处理长于 `max_seq_len` 的行：`trim`、`trim_oldest`、`drop` 或 `error`。
  'For faulty rows: `raise` stops the run; `skip` lists them in a file; `skip_few` does so unless they are most of a source.': 如何处理有错的行：`raise` 停止训练；`skip` 跳过并记入文件；`skip_few` 同样跳过，除非它们占了数据源的大半。
  Pack several samples into one sequence, with separate attention.: 把多个样本打包成一个序列，注意力互相隔离。
  Compute a shared prefix once for all its samples in a pack.: 同一打包序列中，样本的公共前缀只计算一次。
  Rows in a pack, as in ERNIEKit. `max_seq_len` then bounds each row, and not the pack.: 每个打包序列的行数，同 ERNIEKit。此时 `max_seq_len` 限制的是每一行，而不是整个序列。
  Shuffle the training data anew for each epoch.: 每轮重新打乱训练数据。
  Where relative image paths start. By default, at their data file's folder.: 图片相对路径的起点。默认是数据文件所在的文件夹。
  Download images that are URLs, once, into the cache.: 把网址形式的图片下载到缓存，只下载一次。
  Smaller images are scaled up to this area. By default, the model's.: 更小的图片会放大到这个面积。默认用模型的设置。
  Larger images are scaled down to this area. By default, the model's.: 更大的图片会缩小到这个面积。默认用模型的设置。
  The cache of tokenised data. By default `$ERNIEKIT_CACHE`, or `~/.cache/erniekit`.: 分词后数据的缓存位置。默认是 `$ERNIEKIT_CACHE` 或 `~/.cache/erniekit`。
  ? 'A LoRA adapter to continue training: a run''s folder, an adapter''s folder, a checkpoint or a hub name. It keeps its own layers, ranks and alphas.'
  : 要接着训练的 LoRA 适配器：训练的文件夹、适配器的文件夹、检查点或模型库中的名称。沿用它自己的层、秩和 alpha。
  'The hub to download from: `huggingface`, `modelscope` or `aistudio`. By default the first.': 从哪个模型库下载：`huggingface`、`modelscope`、`aistudio`。默认是第一个。
  The branch, tag or commit of a hub name. A folder is used as it is.: 模型库中的分支、标签或提交。对文件夹无效。
  '`Full` for full fine-tuning, or `LoRA`.': '`Full` 为全量微调，或 `LoRA`。'
  LoRA's rank. The default [depends on the method](defaults.md#rate-schedule-and-rank).: LoRA 的秩。默认值取决于训练方法。
  ? The linear layers that get LoRA adapters, as in `q_proj,v_proj`. By default all but the LM head. A name that the decoder has matches only there; `*q_proj` matches in the vision encoder too.
  : 加 LoRA 适配器的线性层，如 `q_proj,v_proj`。默认是除语言模型头以外的全部。解码器中存在的名称只匹配解码器；`*q_proj` 也匹配视觉编码器。
  LoRA's alpha. -1 means twice the rank, or 4 with `rslora`.: LoRA 的 alpha。-1 表示秩的两倍，使用 `rslora` 时为 4。
  Dropout on the input of the LoRA adapters.: LoRA 适配器输入上的 dropout。
  ? Attention dropout is not implemented. Set 0, the only accepted value, to train a model whose `config.json` asks for it, as Granite's does.
  : 未实现注意力 dropout。若模型的 `config.json` 要求它（如 Granite），请设为 0，这是唯一可用的值。
  'rsLoRA: scale by alpha / sqrt(rank), not alpha / rank.': rsLoRA：按 alpha / sqrt(rank) 缩放，而不是 alpha / rank。
  'LoRA+: multiplies the B matrices'' learning rate.': LoRA+：B 矩阵学习率的倍数。
  ? Modules that are fully trained beside the LoRA adapters, as in `embed_tokens,lm_head`. They are trained even if `freeze_modules` names them.
  : 在 LoRA 适配器之外做全量训练的模块，如 `embed_tokens,lm_head`。即使 `freeze_modules` 列出了它们也会训练。
  Modules that are not trained and get no adapters, as in `embed_tokens,layers.0-11`.: 不训练、也不加适配器的模块，如 `embed_tokens,layers.0-11`。
  Freezes all but the decoder's last N layers and `modules_to_save`. A negative N means the first layers.: 只训练解码器的最后 N 层和 `modules_to_save`，其余冻结。N 为负数时指最前面的几层。
  'Freezes the vision encoder, projector or language model: `freeze_vision`, `freeze_aligner` or `freeze_lm`.': 冻结视觉编码器、投影层或语言模型：`freeze_vision`、`freeze_aligner`、`freeze_lm`。
  The seed for the data's order and LoRA's initialisation.: 数据顺序和 LoRA 初始化的随机种子。
  Evaluate before and after training, if there is evaluation data.: 有评估数据时，在训练前后各评估一次。
  ? Epochs to train, up to 1,000,000. May be a fraction. By default it is [chosen from the data](defaults.md#steps-and-epochs), or 1 where a step is set in packs.
  : 训练轮数，最多 1,000,000，可以是小数。默认根据数据选定；按打包序列设置每步大小时为 1。
  Optimizer steps. Overrides `num_train_epochs` unless -1. Data repeats as needed.: 优化器步数。不为 -1 时取代 `num_train_epochs`。数据按需重复。
  ? Examples in one optimizer step, over all ranks, however they are packed. GRPO counts prompts. If no key sizes a step, it is [chosen from the data](defaults.md#steps-and-epochs).
  : 每个优化器步的样本数，为所有进程之和，与打包方式无关。GRPO 按提问计数。未设置任何每步大小时，根据数据选定。
  ? 'Micro-batch size, in packs per device; by default 1. Without `samples_per_step`, setting it sizes a step in packs. Alias: `per_device_train_batch_size`.'
  : 微批大小，即每个设备的打包序列数，默认为 1。未设 `samples_per_step` 时，设置它即按打包序列决定每步大小。别名：`per_device_train_batch_size`。
  Micro-batches per device in a step. By default 1, or what `global_batch_size` needs.: 每步中每个设备的微批数。默认为 1，或按 `global_batch_size` 推算。
  Packs in one optimizer step, over all ranks.: 每个优化器步的打包序列数，为所有进程之和。
  AdamW's peak learning rate. The default [depends on the method](defaults.md#rate-schedule-and-rank).: AdamW 的峰值学习率。默认值取决于训练方法。
  ? 'The schedule: `linear` (the default), `cosine`, `constant` or `constant_with_warmup`.'
  : 学习率调度：`linear`（默认）、`cosine`、`constant` 或 `constant_with_warmup`。
  Learning rate warm-up, in steps. If unset, only the default schedule has one.: 学习率预热的步数。不设置时，只有默认的调度带预热。
  The warm-up as a fraction of all steps, if `warmup_steps` is 0 or not set.: 预热占总步数的比例，在 `warmup_steps` 为 0 或未设置时生效。
  The final learning rate of `linear` and `cosine`.: '`linear` 和 `cosine` 的最终学习率。'
  The embeddings' learning rate relative to the head's. Layers between rise evenly.: 词向量层相对于输出层的学习率。中间各层均匀递增。
  AdamW's weight decay. Not applied to biases and norms.: AdamW 的权重衰减。不作用于偏置和归一化层。
  AdamW's decay rate for the first moment.: AdamW 一阶矩的衰减率。
  AdamW's decay rate for the second moment.: AdamW 二阶矩的衰减率。
  AdamW's epsilon.: AdamW 的 epsilon。
  'Gradient clipping: the largest global norm, or 0 for none.': 梯度裁剪：全局范数的上限，0 表示不裁剪。
  ? 'DPO: the preference loss, one of `sigmoid`, `ipo`, `simpo`, `orpo`, `or`, `hinge`, `dpop`, `kto_pair`, `sppo_hard` or `nca_pair`. GRPO: `dapo`, `grpo`, `dr_grpo` or `cispo`, by default the first.'
  : 损失函数：`sigmoid`、`ipo`、`simpo`、`orpo`、`or`、`hinge`、`dpop`、`kto_pair`、`sppo_hard`、`nca_pair`、`dapo`、`grpo`、`dr_grpo`、`cispo`。从 `dapo` 起是 GRPO 的，默认为 `dapo`；之前的是 DPO 的偏好损失。
  ? 'DPO and KTO: scales the rewards. For `orpo`, the weight of the odds ratio. GRPO: the weight of the KL penalty, by default 0. Distill: 0 is the forward KL, 1 (the default) the reverse KL, and between them is the generalised JSD.'
  : DPO 和 KTO：奖励的缩放系数；对 `orpo` 是几率比的权重。GRPO：KL 惩罚的权重，默认为 0。蒸馏：0 为正向 KL，1（默认）为反向 KL，两者之间为广义 JSD。
  'DPO: the fraction of preferences assumed wrong, for `sigmoid` and `simpo`.': DPO：假定有误的偏好所占的比例，用于 `sigmoid` 和 `simpo`。
  'DPO: the reward margin that `simpo` aims for.': DPO：`simpo` 的目标奖励间隔。
  'DPO: `sigmoid` aims for a margin of this times the log of a row''s score gap.': DPO：`sigmoid` 的目标间隔，为此值乘以该行分差的对数。
  'DPO: `dpop`''s penalty when the chosen answer''s logprob drops.': DPO：较好回答的对数概率下降时 `dpop` 的惩罚。
  'DPO: the weight of the preference loss.': DPO：偏好损失的权重。
  'KTO: the weight of rows whose label is true.': KTO：标签为真的行的权重。
  'KTO: the weight of rows whose label is false.': KTO：标签为假的行的权重。
  'DPO and KTO: the weight of an SFT loss on the good answers. For `orpo`, 0 means 1.': DPO 和 KTO：好回答上 SFT 损失的权重。对 `orpo`，0 表示 1。
  ? 'DPO: rescale both answers'' logprobs to their mean length. ERNIEKit''s default is true. `ipo`, `simpo`, `orpo` and `or` always normalise by length.'
  : DPO：把两个回答的对数概率换算到二者的平均长度。ERNIEKit 的默认值为 true。`ipo`、`simpo`、`orpo` 和 `or` 总是按长度归一化。
  'RM: the weight of a term that keeps rewards around 0, such as 0.01.': RM：使奖励保持在 0 附近的项的权重，如 0.01。
  'GRPO: the completions that are sampled for each prompt.': GRPO：每条提问采样的回答数。
  'GRPO and Distill: the most tokens in a completion.': GRPO 和蒸馏：一条回答最多的 token 数。
  'GRPO and Distill: divides the logits, in sampling and in the loss.': GRPO 和蒸馏：在采样和损失中用来除 logits 的温度。
  'GRPO: the probability ratio is clipped to this distance from 1.': GRPO：概率比被裁剪到与 1 相差不超过此值。
  'GRPO: replaces `epsilon` above 1. For `cispo` it is the largest ratio, by default 5.': GRPO：在大于 1 的一侧取代 `epsilon`。对 `cispo` 是概率比的上限，默认为 5。
  'GRPO: divide advantages by the rewards'' standard deviation in the `group`, in the step (`batch`), or by `none`.': GRPO：优势除以哪个范围内奖励的标准差：组内（`group`）、整步（`batch`），或不除（`none`）。
  'GRPO: a ratio for each `token`, or one for each `sequence` (GSPO).': GRPO：每个 `token` 一个概率比，或每个 `sequence` 一个（GSPO）。
  'GRPO: the steps that are taken from one sampling.': GRPO：一次采样用于训练的步数。
  'GRPO: do not train completions that were cut off. Their rewards count.': GRPO：不训练被截断的回答。它们的奖励仍然计入。
  ? 'GRPO: weighs the loss by the trainer''s probability over the sampler''s: `none`, `token_truncate`, `token_mask`, `sequence_truncate` or `sequence_mask`. A weight above 3 is truncated to 3, or masked.'
  : GRPO：按训练端与采样端的概率之比给损失加权：`none`、`token_truncate`、`token_mask`、`sequence_truncate`、`sequence_mask`。大于 3 的权重会被截断为 3，或被屏蔽。
  'Distill: the teacher, as a hub name, or a model''s or run''s folder.': 蒸馏：教师模型，可以是模型库中的名称，或模型、训练的文件夹。
  'Distill: the share of steps on the student''s own samples. The others are on the data''s answers.': 蒸馏：使用学生自己采样结果的步数占比。其余各步使用数据中的回答。
  ? 'GRPO: the [rewards](rewards.md). Each is `file.py:function`, a task metric''s name, `math`, `think_format`, `length_penalty`, a reward model, or from Python a callable. By default, the task metric that fits the rows'' answers.'
  : GRPO：奖励。每项可以是 `file.py:function`、任务指标的名称、`math`、`think_format`、`length_penalty`、奖励模型，或在 Python 中传入的函数。默认是适合各行答案的任务指标。
  'GRPO: a weight for each of `reward_funcs`. By default all are 1.': GRPO：`reward_funcs` 中每项的权重。默认都为 1。
  'GRPO: the seconds after which a call of a reward function stops the run. 0 means never.': GRPO：奖励函数的一次调用超过这么多秒就停止训练。0 表示不限。
  ? 'GRPO: `length_penalty` falls from 0 to -1 over this many last tokens of `max_completion_length`. By default a fifth of them.'
  : GRPO：`length_penalty` 在 `max_completion_length` 最后这么多个 token 内从 0 降到 -1。默认为其五分之一。
  'With `tools`: the most turns of a completion whose calls are run. By default only `max_completion_length` limits them.': 使用 `tools` 时：一条回答中最多执行多少轮调用。默认只受 `max_completion_length` 限制。
  'With `tools`: the seconds after which a call gets an error as its result. 0 means never.': 使用 `tools` 时：一次调用超过这么多秒，就以错误作为结果。0 表示不限。
  'MoE: the weight of the load-balancing loss. By default 1e-5, and 0 with LoRA.': MoE：负载均衡损失的权重。默认为 1e-5，使用 LoRA 时为 0。
  'MoE: the weight of the router z-loss.': MoE：路由 z-loss 的权重。
  'MoE: the weight of the routers'' orthogonal loss.': MoE：路由正交损失的权重。
  'MoE: with false, ERNIE''s routers ignore their correction bias.': MoE：为 false 时，ERNIE 的路由忽略其校正偏置。
  Steps between lines of `metrics.jsonl`.: 每隔多少步向 `metrics.jsonl` 写一行。
  Log by `steps`, `epoch` or `no`.: 按步（`steps`）或按轮（`epoch`）记录，或不记录（`no`）。
  'Trackers besides `metrics.jsonl`: any of `visualdl`, `tensorboard`, `wandb`, `swanlab` or `none`.': '`metrics.jsonl` 之外的实验跟踪工具，可多选：`visualdl`、`tensorboard`、`wandb`、`swanlab`、`none`。'
  The trackers' folder. By default `output_dir/visualdl`, and so on.: 跟踪工具的文件夹。默认是 `output_dir/visualdl` 等。
  Steps between evaluations during training.: 训练中每隔多少步评估一次。
  'Evaluate by `steps`, `epoch` or `no`. Alias: `eval_strategy`.': 按步（`steps`）或按轮（`epoch`）评估，或不评估（`no`）。别名：`eval_strategy`。
  The most batches per device in an evaluation. -1 means all.: 一次评估中每个设备最多的批数。-1 表示全部。
  ? 'Metrics on the answers that the model generates for the evaluation rows: `exact_match`, `accuracy`, `precision`, `recall`, `f1`, `edit_distance`, `json_fields`, `tool_calls`, `number`, `rouge_l`, `teds`, `box_f1`, `box_text_f1` or `file.py:function`. By default they are [chosen from the references](evaluation.md#the-default-metric). `none` turns that off.'
  : 对模型在评估行上生成的回答计算的指标：`exact_match`、`accuracy`、`precision`、`recall`、`f1`、`edit_distance`、`json_fields`、`tool_calls`、`number`、`rouge_l`、`teds`、`box_f1`、`box_text_f1`、`file.py:function`。`none` 表示关闭。默认根据参考答案选定。
  ? The most tokens to generate, for `eval_metrics` and `predict`. By default 512, or twice the longest reference if the metric is the default one. GRPO and Distill evaluate with `max_completion_length` unless this is set.
  : '`eval_metrics` 和 `predict` 最多生成的 token 数。默认为 512；使用默认指标时为最长参考答案的两倍。不设置时，GRPO 和蒸馏按 `max_completion_length` 评估。'
  A file with a JSON schema that the answers of evaluation and `predict` [must follow](structured-output.md).: 一个 JSON schema 文件，评估和 `predict` 的回答必须符合它。
  A regular expression that those answers must match.: 这些回答必须匹配的正则表达式。
  The texts that those answers must be one of. `auto` means the trained classes.: 这些回答只能从中选择的文本。`auto` 表示训练过的类别。
  ? 'The metric that picks the best checkpoint, which is kept: `loss`, `token_accuracy`, one of `eval_metrics`, a classifier''s `f1`, or a reward of DPO or KTO.'
  : 用来挑选并保留最佳检查点的指标：`loss`、`token_accuracy`、`eval_metrics` 中的一项、分类的 `f1`，或 DPO、KTO 的某个奖励。
  For `metric_for_best_model`. True by default, except for `loss` and `edit_distance`.: '`metric_for_best_model` 是否越大越好。除 `loss` 和 `edit_distance` 外默认为 true。'
  Make the best checkpoint the final model. The metric is `loss` by default.: 以最佳检查点作为最终模型。默认按 `loss` 挑选。
  End the run after this many evaluations in a row that are no better than the best.: 连续这么多次评估都不优于最佳结果时，提前结束训练。
  Steps between checkpoints. GRPO and Distill have slower steps, and 25.: 每隔多少步保存一个检查点。GRPO 和蒸馏每步较慢，默认为 25。
  Save by `steps`, `epoch` or `no`.: 按步（`steps`）或按轮（`epoch`）保存，或不保存（`no`）。
  How many checkpoints are kept, or 0 for all. The newest and the best always are.: 保留多少个检查点，0 表示全部。最新的和最佳的总会保留。
  Ranks on this node. `auto` is one per visible GPU or other accelerator, and one on CPU.: 本节点的进程数。`auto` 为每个可见的 GPU 或其他加速卡一个，CPU 上为一个。
  'Gradient checkpointing: recompute each layer in the backward pass, to save memory.': 梯度检查点：在反向传播时重算每一层，以节省显存。
  Host memory per rank, in GiB, for caching a frozen vision encoder's outputs.: 每个进程用于缓存冻结的视觉编码器输出的内存，单位 GiB。
  ? 'Precision: `fp32`, `bf16` or `fp16`. `auto` is `bf16` where the device has it, else `fp32`. On the CPU, `auto` picks `bf16` only to train, and there is no `fp16`. `wint8` and `nf4` (QLoRA) quantise frozen linear layers to 8 or 4 bits, and compute as `auto`.'
  : 精度：`fp32`、`bf16` 或 `fp16`。`auto` 在设备支持时为 `bf16`，否则为 `fp32`。CPU 上 `auto` 只在训练时选 `bf16`，且没有 `fp16`。`wint8` 和 `nf4`（QLoRA）把冻结的线性层量化为 8 位或 4 位，计算精度同 `auto`。
  'Accelerators: AMP level. `O2` holds weights in half precision; `O1` does not.': 加速卡：AMP 级别。`O2` 以半精度保存权重，`O1` 则不。
  'Accelerators: accumulate gradients in float32.': 加速卡：以 float32 累积梯度。
  'Accelerators: more ops to autocast to half precision.': 加速卡：额外自动转为半精度的算子。
  'Accelerators: more ops to keep in float32.': 加速卡：额外保持 float32 的算子。
  'Accelerators: the initial loss scale for `fp16`.': 加速卡：`fp16` 的初始损失缩放。
  ? "Accelerators: operations that skip their fused kernel, of `rms_norm`, `swiglu`, `rope`, `attention`, `hopper_attention`, `tower_attention`, `varlen_attention`, `experts`, `label_scores`, `quantized_linear` or `adamw`."
  : 加速卡：不使用融合算子的运算，可选 `rms_norm`、`swiglu`、`rope`、`attention`、`hopper_attention`、`tower_attention`、`varlen_attention`、`experts`、`label_scores`、`quantized_linear`、`adamw`。
  ? "Accelerators: ranks that divide each layer's heads, MLP and experts, and the vocabulary. They read the same batch."
  : 加速卡：张量并行的进程数。它们切分每一层的注意力头、MLP、专家以及词表，并读取同一个批次。
  ? "Accelerators: data-parallel ranks that divide each MoE layer's experts, and send tokens to each other."
  : 加速卡：专家并行的进程数。这些数据并行的进程切分每个 MoE 层的专家，并互相发送 token。
  ? "Accelerators: under `sharding`, communicate while layers compute. On GPUs, also pin the memory of `offload_optim`. No real device has run this."
  : 加速卡：使用 `sharding` 时，让通信与计算重叠。在 GPU 上还会为 `offload_optim` 使用锁页内存。尚未在真实设备上运行过。
  ? 'Accelerators: the ZeRO stage across GPUs. `stage1` shards the optimizer state, `stage2` the gradients too, and `stage3` the weights too, as FSDP does.'
  : 加速卡：多卡间的 ZeRO 级别。`stage1` 切分优化器状态，`stage2` 再切分梯度，`stage3` 再切分权重，类似 FSDP。
  'Accelerators: ranks in a ZeRO sharding group. -1 means all, and 1 turns sharding off.': 加速卡：一个 ZeRO 切分组的进程数。-1 表示全部，1 表示不切分。
  'Accelerators: offload the optimizer state to host memory.': 加速卡：把优化器状态卸载到主机内存。

# Sentences within verdicts, warnings and errors. They are patterns, and are tried in this order.
messages:
  The model got better.: 模型变好了。
  It is not clear whether the model got better.: 无法确定模型是否变好。
  The model did not get better.: 模型没有变好。
  The model did not learn the task.: 模型没有学会这项任务。
  The model got worse.: 模型变差了。
  Nothing was evaluated, so it is not known whether the model got better.: 没有做评估，因此不知道模型是否变好。
  Set eval_split=0.1 or eval_dataset_path, and leave do_eval on.: 请设置 eval_split=0.1 或 eval_dataset_path，并保持 do_eval 开启。
  The run began without an evaluation, so it is not known whether the model got better.: 训练开始时没有评估，因此不知道模型是否变好。
  Run `erniekit compare` with the base model and this run's folder.: 请对基座模型和这次训练的文件夹运行 `erniekit compare`。
  It gets {right} of {rows} held-out row(s) right ({share}), and got {before} before.: 在留出的 {rows} 行中答对 {right} 行（{share}），训练前为 {before}。
  On {rows} held-out row(s), the loss went from {before} to {after}.: 在留出的 {rows} 行上，损失从 {before} 变为 {after}。
  On {rows} held-out row(s), {metric} went from {before} to {after}, where lower is better.: 在留出的 {rows} 行上，{metric} 从 {before} 变为 {after}（越低越好）。
  On {rows} held-out row(s), {metric} went from {before} to {after}.: 在留出的 {rows} 行上，{metric} 从 {before} 变为 {after}。
  They all have the answer {answer}, so they cannot show whether the model tells rows apart.: 这些行的答案都是 {answer}，因此看不出模型能否区分不同的行。
  That is no better than always giving the commonest answer, {answer}, which gets {score}.: 这并不比总是给出最常见的答案 {answer} 更好，后者得 {score}。
  That is not clearly better than always giving the commonest answer, {answer}, which gets {score}.: 这并不明显优于总是给出最常见的答案 {answer}，后者得 {score}。
  The chosen answer has the higher reward in {share} of them.: 其中 {share} 的行里，较好的回答得到了更高的奖励。
  '{count} of its {answers} answer(s) {verb} no class at all, such as {example}.': '{answers} 条回答中有 {count} 条不属于任何类别，例如 {example}。'
  The held-out loss rose from {before} to {after}.: 留出行上的损失从 {before} 升到了 {after}。
  ? The prompts of {rows} held-out row(s) are in the training data too, so new rows may score lower. `erniekit check` lists them.
  : 有 {rows} 个留出行的提问也出现在训练数据中，因此新数据上的得分可能更低。`erniekit check` 会列出这些行。
  Hold out rows with other answers too.: 请同时留出答案不同的行。
  More held-out rows would tell a change from chance.: 留出更多的行，才能区分真实变化和偶然波动。
  The model got these rows right already. Hold out harder ones.: 模型原本就能答对这些行。请留出更难的行。
  'Raise max_new_tokens: some expected answers are longer than it allows.': 请调大 max_new_tokens：有些参考答案超过了这个长度。
  The model gives one class for every row. Add rows of the rarer classes, or repeat those that you have.: 模型对每一行都给出同一个类别。请增加少数类别的行，或重复已有的行。
  ? The model fits the training rows far better than the held-out ones. Add more varied rows, check that both files follow the same rules, or use a larger model.
  : 模型对训练行的拟合远好于留出行。请增加更多样的行，检查两个文件的规则是否一致，或换用更大的模型。
  Lower learning_rate or num_train_epochs, and see the rows with `erniekit preview`.: 请调小 learning_rate 或 num_train_epochs，并用 `erniekit preview` 查看这些行。
  Raise num_train_epochs, add rows, or use a larger model.: 请调大 num_train_epochs、增加数据，或换用更大的模型。
  The run had only {steps} step(s). Set {settings} for {more} steps.: 这次训练只有 {steps} 步。设置 {settings} 可训练 {more} 步。
  A rate of {rate} is low for this method and model. Set learning_rate={better}.: 对这种方法和模型，学习率 {rate} 偏低。请设置 learning_rate={better}。
  A rate of {rate} is high for this method and model. Set learning_rate={better}.: 对这种方法和模型，学习率 {rate} 偏高。请设置 learning_rate={better}。
  In {share} of the groups, all completions had one reward, which teaches nothing. Read some in {file}.: 在 {share} 的组中，所有回答的奖励都相同，模型无从学习。请查看 {file} 中的例子。
  this run has only {steps} step(s), of {size} each. That is too few updates to learn from. Set {settings} for {more} steps.: 这次训练只有 {steps} 步（每步 {size}），更新次数太少。设置 {settings} 可训练 {more} 步。
  'no training row has the class of {rows} held-out row(s), such as {place}, so the model cannot learn it: {labels}.': 有 {rows} 个留出行（如 {place}）的类别不在训练行中，模型无法学会：{labels}。
  ? 'a class is spelled another way in {rows} row(s), such as {place}: {labels}. Each spelling is trained and scored as a class of its own, so spell them alike.'
  : 有 {rows} 行（如 {place}）的类别写法不同：{labels}。每种写法都会被当作单独的类别，请统一写法。
  ({tokens} tokens, {trained} trained): （{tokens} 个 token，训练其中 {trained} 个）
  The prompt is empty. Fill it in or remove the row.: 提问为空。请补上内容或删除该行。
  The text is empty. Fill it in or remove the row.: 文本为空。请补上内容或删除该行。
  An answer is empty, which teaches silence. Fill it in or remove it.: 回答为空，这会教模型不作答。请补上内容或删除。
  '''label'' is empty. Give the row''s class, or remove the row.': '''label'' 为空。请填写该行的类别，或删除该行。'
  The row has {cells} cells and the header names {columns}.: 该行有 {cells} 个单元格，而表头有 {columns} 列。
  Put cells that contain {separator} in double quotes.: 请给含有 {separator} 的单元格加上双引号。
  The row is not valid JSON ({cause}). Use double quotes, and keep a row on one line.: 该行不是合法的 JSON（{cause}）。请使用双引号，并把每条数据写在一行内。
  '{file}: {count} row(s) skipped as faulty.': '{file}：跳过了 {count} 个有错的行。'
  The row has {fields}, which is no known format.: 该行的字段是 {fields}，不属于已知的格式。
  ? The byte {byte} is not valid in this encoding, or is half a surrogate pair. Save the file as UTF-8, or set encoding, as in encoding=gb18030 or encoding=cp1252.
  : 字节 {byte} 在当前编码下无效。请把文件另存为 UTF-8，或选择它的编码，如 GB18030。
  'Longer than max_seq_len ({limit}): it needs at least {tokens} tokens.': 超过了 max_seq_len（{limit}）：至少需要 {tokens} 个 token。
  Raise that, shorten the row, or change too_long.: 请调大该值、缩短该行，或修改 too_long。
  Turns cut to fit max_seq_len ({limit}).: 为不超过 max_seq_len（{limit}），删去了部分轮次。
  The image ({path}) does not exist. Relative paths start at the data file's folder, or at image_root.: 图片（{path}）不存在。相对路径从数据文件所在的文件夹或 image_root 算起。
  The image ({path}) lies outside the folder that this page may read. Copy it there.: 图片（{path}）在此页面可读取的文件夹之外。请把它复制进来。
  '{file} has fields that are not used: {fields}.': '{file} 中的这些字段没有用到：{fields}。'
  '{file} is empty: it has no rows.': '{file} 是空的，没有任何数据行。'
  '{count} row(s) cannot be used:': 有 {count} 行无法使用：
  'Fix them, or set on_error: skip to continue without them.': '请修正这些行，或设置 on_error: skip 以跳过它们。'
  There is no data file {path}.: 找不到数据文件 {path}。
  Out of memory. Close other programs, or use a smaller model.: 内存不足。请关闭其他程序，或换用更小的模型。
  Check the path, its permissions and the free disk space.: 请检查路径、权限和磁盘剩余空间。
  Something unforeseen went wrong ({error}). Please report it.: 出现了意外的错误（{error}）。欢迎向我们反馈。
  The process ended without a message. It may have been killed for lack of memory, or the machine was restarted.: 进程没有留下任何消息就结束了。可能是因内存不足被终止，或机器重启过。
  The work was cut short, by a job that needs the device or for lack of memory. Try again.: 操作被中断，可能是有任务需要使用设备，或内存不足。请重试。
  '{path} leads outside the folder that this page may read. Copy it there, or start `erniekit ui` in a folder that holds it.': '{path} 在此页面可读取的文件夹之外。请把它复制进来，或在包含它的文件夹中启动 `erniekit ui`。'
  '{file} is Python code, which this page does not run. If you trust it, start `erniekit ui` with --allow-code.': '{file} 是 Python 代码，此页面不会运行它。如果你信任它，请在启动 `erniekit ui` 时加上 --allow-code。'
  This page starts no job on several nodes. Run `erniekit train` on each.: 此页面不能启动多机任务。请在每台机器上运行 `erniekit train`。
  This page answers only at 127.0.0.1 and localhost.: 此页面只能通过 127.0.0.1 或 localhost 访问。
  Only the page itself may send this request.: 只有页面本身可以发出此请求。
  Open the address that `erniekit ui` printed, with its token.: 请打开 `erniekit ui` 输出的带令牌的地址。
  There is no such page.: 没有这个页面。
  '{name} cannot be a name. Use a short one, without a slash or a leading dot.': '{name} 不能用作名称。名称应简短，不含斜杠，且不以点开头。'
  '{name} is no data file or image. Save it as .csv, .xlsx, .jsonl or .parquet.': '{name} 不是数据文件或图片。请另存为 .csv、.xlsx、.jsonl 或 .parquet。'
  '{name} is over the limit of {size} GiB for an upload. Copy it into the folder instead.': '{name} 超过了 {size} GiB 的上传上限。请直接把它复制到文件夹中。'
  The request is over the limit of {size} MiB. Send less.: 请求超过了 {size} MiB 的上限。请减少内容。
  '{path} was written by a later release. Upgrade erniekit.': '{path} 由更新的版本写入。请升级 erniekit。'
  There is no run {name}. It may have been moved.: 找不到训练 {name}。它可能已被移走。
  There is a run named {name} already. Choose another name.: 已有名为 {name} 的训练。请换一个名称。
  Its files are damaged. Restore them, or remove the folder.: 它的文件已损坏。请恢复这些文件，或删除该文件夹。
  The run never began, so it has no settings. Start a new one.: 这次训练从未开始，因此没有设置。请新建训练。
  The run has no file {name}.: 这次训练没有文件 {name}。
  The run does not say which model it was tuned from.: 这次训练没有记录它的基座模型。
  Choose a data file.: 请选择数据文件。
  Choose from 2 to {most} runs to compare.: 请选择 2 到 {most} 次训练进行对比。
  The chat's messages cannot be read. Start a new chat.: 无法读取对话内容。请开始新对话。
  The device is busy with {run}. Chat when that has ended.: 设备正被 {run} 占用。请等它结束后再对话。
